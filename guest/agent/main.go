// Agent runs a sandbox's containers in the guest, on the host's orders.
//
// It boots knowing nothing of them. All that it does before it prints
// [protocol.ReadyLine] can end up in a snapshot that many sandboxes share.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"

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
	acceptControl, err := listen(transport, protocol.PortControl)
	if err != nil {
		return err
	}
	acceptFiles, err := listen(transport, protocol.PortFiles)
	if err != nil {
		return err
	}
	s, err := newSandbox()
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
	go func() { failed <- s.serveFiles(acceptFiles) }()
	go func() { failed <- s.serveControl(acceptControl, calls) }()
	if err := rehearse(calls); err != nil {
		return fmt.Errorf("rehearse: %w", err)
	}
	fmt.Println(protocol.ReadyLine)
	return <-failed
}

func (s *sandbox) serveFiles(accept acceptFunc) error {
	port, err := accept()
	if err != nil {
		return err
	}
	if err := errors.Join(s.share.KeepTime(), s.share.Attach(port)); err != nil {
		return err
	}
	port.Close()
	close(s.shareAttached)
	<-s.share.Done()
	return errRelayEnded
}

func (s *sandbox) serveControl(accept acceptFunc, calls streamListener) error {
	port, err := accept()
	if err != nil {
		return err
	}
	if s.session, err = protocol.GuestSession(port); err != nil {
		return err
	}
	for {
		stream, err := s.session.Accept()
		if err != nil {
			return fmt.Errorf("the host's session ended: %w", err)
		}
		go s.route(stream, calls)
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
		s.standIns.attach(header, stream)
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
