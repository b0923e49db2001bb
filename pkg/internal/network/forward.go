package network

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/internal/network/slots"
	"github.com/csbx/csbx/pkg/protocol"
)

var forwardTable = nft.Table{Family: nft.Inet, Name: "csbx-forward"}

// maxForwards bounds the forwarded connections; further ones wait.
const maxForwards = 256

// forwardPorts relays every TCP connection to 127.0.0.1 in this namespace to
// the same port of the guest's localhost. That is where a CRI runtime dials
// for a port-forward, with no word to the OCI runtime. The guest tries both
// versions of IP, so one will do here.
func (n *Network) forwardPorts() error {
	listener, err := listenTransparently(ipv4.loopback)
	if err != nil {
		return err
	}
	n.held = append(n.held, listener)

	const chain = "divert"
	batch := &nft.Batch{}
	batch.AddTable(forwardTable)
	batch.AddHook(forwardTable, chain, nft.Hook{Number: unix.NF_INET_PRE_ROUTING})
	batch.AddRule(forwardTable, chain, ipv4.is(), ipv4.destination.Is(ipv4.loopback.AsSlice()...),
		nft.Protocol.Is(unix.IPPROTO_TCP), tcpFlags.Masked(tcpSYN|tcpACK).Is(tcpSYN),
		nft.Divert(ipv4.destination, portOf(listener.Addr())))
	n.rules.mu.Lock()
	defer n.rules.mu.Unlock()
	if err := n.rules.commit(batch); err != nil {
		return errors.New("nftables refused a tproxy rule: " + describe(err))
	}
	go n.acceptForwards(listener)
	return nil
}

// listenTransparently returns a listener, at a free port, for [nft.Divert].
func listenTransparently(address netip.Addr) (*net.TCPListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		var result error
		err := socket.Control(func(fd uintptr) { result = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1) })
		return errors.Join(err, result)
	}}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp"+familyOf(address).suffix, netip.AddrPortFrom(address, 0).String())
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

func portOf(address net.Addr) uint16 {
	return address.(*net.TCPAddr).AddrPort().Port()
}

func (n *Network) acceptForwards(listener *net.TCPListener) {
	table := slots.New(maxForwards, heldHere)
	for id := uint64(1); ; id++ {
		client, err := listener.AcceptTCP()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				logrus.WithError(err).Warn("port forwarding has stopped")
			}
			return
		}
		f := &forward{network: n, id: id, client: client}
		release := table.Take(f)
		go func() {
			defer release()
			f.carry()
		}()
	}
}

// heldHere returns the connections over IPv4 that a process of this namespace has open.
func heldHere() (held []protocol.Connection, err error) {
	sockets, err := netlink.SocketDiagTCP(unix.AF_INET)
	end := func(ip net.IP, port uint16) netip.AddrPort { return netip.AddrPortFrom(toAddr(ip), port) }
	for _, s := range sockets {
		if s.INode != 0 {
			held = append(held, protocol.Connection{Local: end(s.ID.Source, s.ID.SourcePort), Remote: end(s.ID.Destination, s.ID.DestinationPort)})
		}
	}
	return held, err
}

// forward is a connection that is relayed to the guest.
type forward struct {
	network *Network
	id      uint64
	client  *net.TCPConn
	// delivered says that the guest has been sent all that the client sent.
	delivered atomic.Bool
	aborting  sync.Once
}

func (f *forward) carry() {
	// A diverted connection keeps the address that was dialled.
	stream, err := f.network.askGuest(protocol.ForwardRequest{Port: portOf(f.client.LocalAddr()), ID: f.id})
	if err == nil {
		protocol.Splice(f.client, forwardStream{stream, f})
		return
	}
	logrus.WithError(err).Debugf("cannot forward %s", f.client.LocalAddr())
	if !errors.Is(err, unix.ECONNREFUSED) {
		f.abort() // The guest may still be trying.
	}
	// It is too late to refuse the connection, so reset it.
	_ = f.client.SetLinger(0)
	_ = f.client.Close()
}

// abort has the guest close its end, which it would keep for as long as its server does.
func (f *forward) abort() {
	f.aborting.Do(func() {
		// The answer is a refusal, since this asks for no connection.
		if stream, err := f.network.askGuest(protocol.ForwardRequest{Abort: f.id}); err == nil {
			_ = stream.Close()
		}
	})
}

// Client implements [slots.Connection].
func (f *forward) Client() *net.TCPConn { return f.client }

// Progress implements [slots.Connection].
func (f *forward) Progress() slots.Progress {
	if f.delivered.Load() {
		return slots.Delivered
	}
	return slots.Carrying
}

// Drop implements [slots.Connection].
func (f *forward) Drop() {
	_ = f.client.Close()
	go f.abort()
}

// forwardStream tells its forward what [protocol.Splice] does with a stream.
type forwardStream struct {
	net.Conn
	of *forward
}

// Abort implements [protocol.Aborter].
func (s forwardStream) Abort() { go s.of.abort() }

func (s forwardStream) Close() error {
	s.of.delivered.Store(true)
	return s.Conn.Close()
}

func (n *Network) askGuest(request protocol.ForwardRequest) (net.Conn, error) {
	stream, err := tellGuest(n, protocol.StreamForward, request)
	if err != nil {
		return nil, err
	}
	reply, err := protocol.Read[protocol.ForwardReply](stream)
	if err == nil && !reply.Connected {
		err = unix.ECONNREFUSED
	}
	if err = cmp.Or(err, stream.SetDeadline(time.Time{})); err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}
