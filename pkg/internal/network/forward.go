package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

var forwardTable = nft.Table{Family: nft.Inet, Name: "csbx-forward"}

const (
	// maxForwards bounds the forwarded connections; further ones wait.
	maxForwards = 256
	// connectTimeout bounds the guest's attempt to connect.
	connectTimeout = 30 * time.Second
)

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
	slots := make(chan struct{}, maxForwards)
	for {
		slots <- struct{}{}
		conn, err := listener.AcceptTCP()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				logrus.WithError(err).Warn("port forwarding has stopped")
			}
			return
		}
		go func() {
			defer func() { <-slots }()
			// A diverted connection keeps the address that was dialled.
			stream, err := n.dialGuest(portOf(conn.LocalAddr()))
			if err != nil {
				logrus.WithError(err).Debugf("cannot forward %s", conn.LocalAddr())
				// It is too late to refuse the connection, so reset it.
				_ = conn.SetLinger(0)
				_ = conn.Close()
				return
			}
			protocol.Splice(conn, stream)
		}()
	}
}

func (n *Network) dialGuest(port uint16) (net.Conn, error) {
	stream, err := n.config.OpenStream(protocol.StreamForward)
	if err != nil {
		return nil, err
	}
	if err := requestForward(stream, port); err != nil {
		_ = stream.Close()
		return nil, err
	}
	return stream, nil
}

func requestForward(stream net.Conn, port uint16) error {
	if err := stream.SetDeadline(time.Now().Add(connectTimeout)); err != nil {
		return err
	}
	if err := protocol.Write(stream, protocol.ForwardRequest{Port: port}); err != nil {
		return err
	}
	reply, err := protocol.Read[protocol.ForwardReply](stream)
	if err != nil {
		return err
	}
	if !reply.Connected {
		return unix.ECONNREFUSED
	}
	return stream.SetDeadline(time.Time{})
}
