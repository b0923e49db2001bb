// Agent runs a sandbox's containers in the guest, on the host's orders.
//
// It boots knowing nothing of them. All that it does before it prints
// [protocol.ReadyLine] can end up in a snapshot that many sandboxes share.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/netconf"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/pkg/protocol"
)

func init() { oci.Init() }

func main() {
	logrus.SetFormatter(&logrus.TextFormatter{DisableColors: true, DisableTimestamp: true})
	logrus.Fatal(serve())
}

// serve serves the host until the sandbox can no longer work.
func serve() error {
	transport := protocol.Transport(os.Getenv(protocol.TransportVariable))
	host, err := openPorts(transport)
	if err != nil {
		return err
	}
	s, err := newSandbox(host)
	if err != nil {
		return err
	}
	oci.ReapStrays()
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	server.RegisterService(protocol.Service, &ttrpc.ServiceDesc{Methods: s.methods()})
	calls := make(streamListener)

	failed := make(chan error)
	go func() { failed <- server.Serve(context.Background(), calls) }()
	go func() { failed <- s.serveFiles() }()
	go func() { failed <- s.serveControl(calls) }()
	// A VM with a scratch disk has a profile. What all of those need goes in the snapshot.
	if os.Getenv(protocol.ScratchVariable) != "" {
		if err := s.storage.prepare(overlayAt(1)); err != nil {
			return err
		}
		netconf.Preload()
	}
	fmt.Println(protocol.ReadyLine)
	return <-failed
}

func (s *sandbox) serveFiles() error {
	if err := errors.Join(s.share.KeepTime(), s.attachFiles()); err != nil {
		return err
	}
	close(s.shareAttached)
	<-s.share.Done()
	return errRelayEnded
}

func (s *sandbox) attachFiles() error {
	port, err := s.host.files.accept()
	if err != nil {
		return err
	}
	defer port.Close()
	return s.share.Attach(port)
}

func (s *sandbox) serveControl(calls streamListener) error {
	for {
		if err := s.serveSession(calls); err != nil {
			return err
		}
	}
}

// serveSession returns nil if the guest was detached, and waits for another.
func (s *sandbox) serveSession(calls streamListener) error {
	port, err := s.host.control.accept()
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
			go s.route(stream, calls)
			continue
		}
		if s.detached.Load() == nil {
			return fmt.Errorf("the host's session ended: %w", err)
		}
		// Closing waits for the session's last frame.
		return cmp.Or(session.Close(), s.host.listen(), protocol.ConfirmHangUp(port))
	}
}

func (s *sandbox) route(stream net.Conn, calls streamListener) {
	header, err := protocol.Read[protocol.Header](stream)
	switch {
	case err != nil:
		stream.Close()
	case header.Kind == protocol.StreamRPC:
		calls <- stream
	case header.Kind == protocol.StreamForward:
		s.network.Forward(stream)
	case header.Kind == protocol.StreamInquiry:
		s.network.Answer(stream)
	case header.Kind == protocol.StreamKeep:
		s.serveKeep(stream)
	case header.Kind == protocol.StreamSocket:
		s.sockets.serve(header.Process, stream)
	case slices.Contains(viewKinds, header.Kind):
		s.serveView(header.Kind, stream)
	case slices.Contains(standInKinds, header.Kind):
		if d := s.detached.Load(); d != nil {
			d.streams[header.Kind] <- stream
		} else {
			s.standIns.attach(header, stream)
		}
	default:
		stream.Close()
		discard(stream)
	}
}

// streamListener hands the streams that carry calls to the ttrpc server.
type streamListener chan net.Conn

func (l streamListener) Accept() (net.Conn, error) { return <-l, nil }
func (l streamListener) Close() error              { return nil }
func (l streamListener) Addr() net.Addr            { return &net.UnixAddr{Name: protocol.Service} }
