package netconf

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

// lastWrite is how long a server has to take what an aborted connection has left.
const lastWrite = time.Second

// Forward connects a [protocol.StreamForward] to the port of the sandbox's
// localhost that it asks for, and closes it when the connection has ended.
func (s *Stack) Forward(stream net.Conn) {
	defer stream.Close()
	request, err := protocol.Read[protocol.ForwardRequest](stream)
	if err != nil {
		return
	}
	if request.Abort != 0 {
		s.endForward(request.Abort)
		_ = protocol.Write(stream, protocol.ForwardReply{})
		return
	}
	ctx := s.beginForward(request.ID)
	defer s.endForward(request.ID)
	conn, err := s.dialLocalhost(ctx, request.Port)
	// If the stream is broken, Splice finds that out and closes conn.
	_ = protocol.Write(stream, protocol.ForwardReply{Connected: err == nil})
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() {
		// These fail once Splice has closed it.
		_, _ = conn.SetReadDeadline(time.Now()), conn.SetWriteDeadline(time.Now().Add(lastWrite))
	})
	protocol.Splice(conn, stream)
}

func (s *Stack) beginForward(id uint64) context.Context {
	if id == 0 {
		return context.Background()
	}
	ctx, cancel := context.WithCancel(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forwards[id] = cancel
	return ctx
}

func (s *Stack) endForward(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cancel := s.forwards[id]; cancel != nil {
		cancel()
		delete(s.forwards, id)
	}
}

func (s *Stack) dialLocalhost(ctx context.Context, port uint16) (conn *net.TCPConn, err error) {
	err = s.enter(func() (err error) {
		for _, localhost := range localhosts {
			var dialled net.Conn
			if dialled, err = new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(localhost, port).String()); err == nil {
				conn = dialled.(*net.TCPConn)
				break
			}
		}
		return err
	})
	return conn, err
}
