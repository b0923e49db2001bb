package standin

import (
	"net"

	"github.com/csbx/csbx/pkg/protocol"
)

// Suspend readies a running stand-in for the end of its session. Output that has
// arrived is still passed on, and signals and input wait. [StandIn.Resume] or
// [StandIn.Dismiss] must follow.
func (s *StandIn) Suspend() {
	<-s.connected
	s.sending.Lock()
	for _, stream := range s.streams {
		stream.Suspend()
	}
}

// Resume goes on with the streams of a new session.
func (s *StandIn) Resume(dial func() (net.Conn, error)) error {
	defer s.sending.Unlock()
	for _, kind := range Kinds {
		stream, err := s.open(dial, kind)
		if err != nil {
			return err
		}
		s.streams[kind].Resume(stream)
	}
	return nil
}

// Dismiss has [StandIn.Run] return exit, once the output that has arrived is written.
func (s *StandIn) Dismiss(exit protocol.Exit) {
	defer s.sending.Unlock()
	s.dismissal.Store(&exit)
	for _, stream := range s.streams {
		stream.End()
	}
}
