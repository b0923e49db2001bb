package proxy

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/network/resolver"
	"github.com/csbx/csbx/pkg/internal/network/slots"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxConnections bounds those that are carried; further ones wait.
const maxConnections = 1024

var program = helper.Register(helper.EgressProxy, run)

// run returns nil when the parent has gone.
func run(self *helper.Self, user int) error {
	listeners, err := self.Listeners()
	if err != nil {
		return err
	}
	if err := self.Confine(helper.Identity{Sandbox: user}); err != nil {
		return err
	}
	link, err := protocol.GuestSession(self.Link)
	if err != nil {
		return err
	}
	s := newServer(
		func(question Question) []netip.Addr { return ask(link, question) },
		func() ([]protocol.Connection, error) { return askHeld(link) })
	for _, listener := range listeners {
		go s.accept(listener.(*net.TCPListener))
	}
	for {
		stream, err := link.Accept()
		if err != nil {
			return nil
		}
		go s.serveParent(stream)
	}
}

// ask takes any failure for a denial.
func ask(link *yamux.Session, question Question) []netip.Addr {
	stream, err := open(link, parentRequest{&question})
	if err != nil {
		return nil
	}
	defer stream.Close()
	addresses, _ := protocol.Read[[]netip.Addr](stream)
	return addresses
}

func askHeld(link *yamux.Session) ([]protocol.Connection, error) {
	stream, err := open(link, parentRequest{})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return protocol.ReadList[protocol.Connection](stream)
}

// server carries the guest's connections.
type server struct {
	authorize func(Question) []netip.Addr
	// patience bounds each wait for a ClientHello or a request's head, and for its answer.
	patience time.Duration
	slots    *slots.Table
}

func newServer(authorize func(Question) []netip.Addr, held func() ([]protocol.Connection, error)) *server {
	return &server{authorize: authorize, patience: time.Minute, slots: slots.New(maxConnections, held)}
}

func (s *server) accept(listener *net.TCPListener) {
	for {
		guest, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			// It is out of descriptors or memory, until a connection ends.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		s.carry(guest, addressOf(guest.LocalAddr()))
	}
}

// carry returns once the connection has a slot.
func (s *server) carry(guest *net.TCPConn, to netip.AddrPort) {
	c := newConnection(s, guest, to)
	release := s.slots.Take(c)
	go func() {
		defer release()
		c.serve()
	}()
}

func (s *server) review() {
	for _, c := range s.slots.Connections() {
		c.(*connection).review()
	}
}

// serveParent leaves the stream with no answer if it fails.
func (s *server) serveParent(stream net.Conn) {
	defer stream.Close()
	wanted, err := protocol.Read[order](stream)
	if err != nil {
		return
	}
	if !wanted.Resolver.IsValid() {
		s.review()
		_ = protocol.Write(stream, order{})
		return
	}
	message, err := protocol.ReadDNS(stream)
	if err == nil {
		message, err = resolver.Exchange(wanted.Resolver, message, wanted.TCP)
	}
	if err == nil {
		_ = protocol.WriteDNS(stream, message)
	}
}

func addressOf(address net.Addr) netip.AddrPort { return address.(*net.TCPAddr).AddrPort() }
