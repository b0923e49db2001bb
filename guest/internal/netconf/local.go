package netconf

import (
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// isOwn reports whether a resolver's address means a server in the container.
func isOwn(resolver netip.Addr, network protocol.Network) bool {
	return slices.Contains(localhosts, resolver) || slices.ContainsFunc(network.Interfaces, func(i protocol.Interface) bool {
		return slices.ContainsFunc(i.Addresses, func(own netip.Prefix) bool { return own.Addr() == resolver })
	})
}

// dialWorkload connects to the workload's own server at the stub's address, if it
// has one, since that is who would answer with no stub. Otherwise conn is nil.
func (s *stub) dialWorkload(tcp bool) (conn net.Conn, release func()) {
	serves := func(other socket) bool {
		at := other.Local.Addr()
		return other.Local.Port() == protocol.DNSPort && other.Remote.Port() == 0 && (at == s.resolver || at.IsUnspecified())
	}
	if !s.own || !slices.ContainsFunc(s.stack.sockets(tcp), serves) {
		return nil, nil
	}
	network, transport := "udp", uint32(unix.IPPROTO_UDP)
	if tcp {
		network, transport = "tcp", unix.IPPROTO_TCP
	}
	restore := func() {}
	dialer := net.Dialer{Timeout: queryTimeout, Control: func(_, _ string, raw syscall.RawConn) error {
		return control(raw, func(fd int) error {
			port, err := bindAnyPort(fd, s.resolver.Is6())
			if err == nil {
				restore, err = s.steering.bypass(serviceAt(transport, s.resolver), port)
			}
			return err
		})
	}}
	err := s.stack.enter(func() (err error) {
		conn, err = dialer.Dial(network, netip.AddrPortFrom(s.resolver, protocol.DNSPort).String())
		return err
	})
	if err != nil {
		restore()
		return nil, nil
	}
	return conn, func() {
		restore()
		_ = conn.Close()
	}
}

func bindAnyPort(fd int, ipv6 bool) (uint16, error) {
	var wildcard unix.Sockaddr = &unix.SockaddrInet4{}
	if ipv6 {
		wildcard = &unix.SockaddrInet6{}
	}
	if err := unix.Bind(fd, wildcard); err != nil {
		return 0, err
	}
	switch bound, err := unix.Getsockname(fd); bound := bound.(type) {
	case *unix.SockaddrInet4:
		return uint16(bound.Port), nil
	case *unix.SockaddrInet6:
		return uint16(bound.Port), nil
	default:
		return 0, err
	}
}

func exchangeDatagram(server net.Conn, query []byte) ([]byte, error) {
	if err := server.SetDeadline(time.Now().Add(clientPatience)); err != nil {
		return nil, err
	}
	if _, err := server.Write(query); err != nil {
		return nil, err
	}
	answer := make([]byte, math.MaxUint16)
	size, err := server.Read(answer)
	return answer[:size], err
}

// halfCloser is a connection whose Close is that of a stream, for [protocol.Splice].
type halfCloser struct{ net.Conn }

func (c halfCloser) Close() error { return protocol.CloseWrite(c.Conn) }

// Abort implements [protocol.Aborter].
func (c halfCloser) Abort() { _ = c.Conn.Close() }
