// Package service answers the host: it accepts the host's session, and hands each call
// and stream to the package whose job it is.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"

	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/inspect"
	"github.com/csbx/csbx/guest/internal/memlimit"
	"github.com/csbx/csbx/guest/internal/netconf"
	"github.com/csbx/csbx/guest/internal/process"
	"github.com/csbx/csbx/guest/internal/supervisor"
	"github.com/csbx/csbx/guest/internal/transport"
	"github.com/csbx/csbx/pkg/protocol"
)

var errRelayEnded = errors.New("the file relay ended")

type service struct {
	host       transport.Ports
	containers *supervisor.Supervisor
	memory     *memlimit.Limit
	network    *netconf.Stack
	warnings   warnings
	calls      streamListener
	session    atomic.Pointer[yamux.Session]
	// filesAttached is closed when the relay has reached the host.
	filesAttached chan struct{}
}

// Serve prints [protocol.ReadyLine], and serves the host until the sandbox can no
// longer work.
func Serve(host transport.Ports, containers *supervisor.Supervisor, memory *memlimit.Limit) error {
	s := &service{
		host: host, containers: containers, memory: memory, warnings: warnings{calls: map[*protocol.Warnings]bool{}},
		calls: make(streamListener), filesAttached: make(chan struct{}),
	}
	s.network = netconf.New(s.openStream)
	containers.BeforeEnd = s.network.FlushAttempts
	logrus.AddHook(&s.warnings)
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	server.RegisterService(protocol.Service, &ttrpc.ServiceDesc{Methods: s.methods()})
	failed := make(chan error)
	go func() { failed <- server.Serve(context.Background(), s.calls) }()
	go func() { failed <- s.serveFiles() }()
	go func() {
		var err error
		for err == nil {
			err = s.serveSession()
		}
		failed <- err
	}()
	fmt.Println(protocol.ReadyLine)
	return <-failed
}

func (s *service) serveFiles() error {
	if err := errors.Join(s.containers.Files.KeepTime(), s.attachFiles()); err != nil {
		return err
	}
	close(s.filesAttached)
	<-s.containers.Files.Done()
	return errRelayEnded
}

func (s *service) attachFiles() error {
	port, err := s.host.Files.Accept()
	if err != nil {
		return err
	}
	defer port.Close()
	return s.containers.Files.Attach(port)
}

// serveSession returns nil if the guest was detached, and waits for another.
func (s *service) serveSession() error {
	port, err := s.host.Control.Accept()
	if err != nil {
		return err
	}
	defer port.Close()
	session, err := protocol.GuestSession(protocol.Lend(port))
	if err != nil {
		return err
	}
	s.session.Store(session)
	for {
		stream, err := session.Accept()
		if err == nil {
			go s.route(stream)
			continue
		}
		if !s.containers.IsDetached() {
			return fmt.Errorf("the host's session ended: %w", err)
		}
		// Closing waits for the session's last frame.
		return cmp.Or(session.Close(), s.host.Listen(), protocol.ConfirmHangUp(port))
	}
}

func (s *service) route(stream net.Conn) {
	header, err := protocol.Read[protocol.Header](stream)
	if err != nil {
		stream.Close()
		return
	}
	switch kind := header.Kind; {
	case kind == protocol.StreamRPC:
		s.calls <- stream
	case kind == protocol.StreamForward:
		s.network.Forward(stream)
	case kind == protocol.StreamInquiry:
		s.network.Answer(stream)
	case slices.Contains(process.StreamKinds, kind):
		s.containers.AttachStream(header, stream)
	default:
		s.exchange(header, stream)
	}
}

// exchange serves a stream for one request, if it is of a known kind, and ends both of its halves.
func (s *service) exchange(header protocol.Header, stream net.Conn) {
	switch find := inspect.Finder(s.containers.Inspect); header.Kind {
	case protocol.StreamKeep:
		find.ServeKeep(stream, s.containers.Keep)
	case protocol.StreamSocket:
		s.containers.Sockets.Serve(header.Process, stream)
	case protocol.StreamProcesses, protocol.StreamDiff, protocol.StreamCopyOut, protocol.StreamCopyIn:
		find.Serve(header.Kind, stream)
	}
	stream.Close()
	_, _ = io.Copy(io.Discard, stream)
}

func (s *service) openStream(kind protocol.StreamKind) (net.Conn, error) {
	return protocol.OpenStream(s.session.Load(), protocol.Header{Kind: kind})
}

// streamListener hands the streams that carry calls to the ttrpc server.
type streamListener chan net.Conn

func (l streamListener) Accept() (net.Conn, error) { return <-l, nil }
func (l streamListener) Close() error              { return nil }
func (l streamListener) Addr() net.Addr            { return &net.UnixAddr{Name: protocol.Service} }
