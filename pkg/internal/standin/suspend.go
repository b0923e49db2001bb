package standin

import (
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

// Suspend readies a running stand-in for the end of its session. Output that has
// arrived is still passed on, and signals and input wait. [StandIn.Resume]
// must follow, unless the process exits.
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

// Backlog is the stdio that a stand-in has taken from one side, and has yet to give
// to the other. It is in no snapshot of the guest, so a checkpoint holds it too.
type Backlog map[protocol.StreamKind][]byte

// holdPatience bounds the wait for a call on a file that can block, such as a serial line.
const holdPatience = 10 * time.Second

// Hold keeps a suspended stand-in, whose session has been closed, from reading or
// writing its stdio until release is called. It waits for no reader.
func (s *StandIn) Hold() (backlog Backlog, release func(), err error) {
	var stopped []*endpoint
	release = func() {
		for _, end := range stopped {
			<-end.turn
		}
	}
	backlog = Backlog{}
	for _, kind := range stdioKinds {
		end, stream := endpoints[kind], s.streams[kind]
		select {
		case end.turn <- struct{}{}:
			stopped = append(stopped, end)
		case <-time.After(holdPatience):
			release()
			return nil, nil, fmt.Errorf("its %s has been blocked for %v; try again when that moves", kind, holdPatience)
		}
		var data []byte
		if kind == protocol.StreamStdin {
			unsent := end.taken - stream.Suspend()
			data = slices.Clone(end.held[len(end.held)-int(unsent):])
		} else {
			data = slices.Concat(end.held, stream.Unread())
		}
		if len(data) > 0 {
			backlog[kind] = data
		}
	}
	return backlog, release, nil
}

// Preload puts a checkpoint's backlog ahead of all other bytes, and comes before
// [StandIn.Run]. Stdio is held until restored is closed, so that a restore that
// fails has neither printed the backlog nor taken any input.
func (s *StandIn) Preload(backlog Backlog, restored <-chan struct{}) {
	for kind, end := range endpoints {
		end.turn <- struct{}{}
		end.held, end.taken = backlog[kind], int64(len(backlog[kind]))
		go func() {
			<-restored
			<-end.turn
		}()
	}
}
