package netconf

import (
	"context"
	"errors"
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// stubTable is the routing table that leads queries to the stubs, and the
	// priority of the rules that choose it.
	stubTable     = 53
	loopbackIndex = 1

	queryTimeout = time.Minute
	// maxClients bounds the TCP connections to one stub; further ones wait.
	maxClients = 64
)

// startStub takes the queries for a resolver in the caller's namespace, and
// passes them to the host. It never looks inside one.
func (s *Stack) startStub(resolver netip.Addr) error {
	if resolver.Is6() && !hasIPv6("lo") {
		return nil // No client can ask there.
	}
	if !resolver.IsLoopback() {
		if err := attract(resolver); err != nil {
			return err
		}
	}
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		var result error
		err := socket.Control(func(fd uintptr) {
			// The address may be no interface's. SO_REUSEADDR leaves the
			// workload's own server room to bind the wildcard address.
			result = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
		})
		return errors.Join(err, result)
	}}
	config.SetMultipathTCP(false)
	address := netip.AddrPortFrom(resolver, protocol.DNSPort).String()
	packets, err := config.ListenPacket(context.Background(), "udp", address)
	if err != nil {
		return except(err, unix.EADDRINUSE)
	}
	go s.serveUDP(packets.(*net.UDPConn), resolver)
	// A stub can be added to a running container, whose own server may have
	// the port by then.
	listener, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return except(err, unix.EADDRINUSE)
	}
	go s.serveTCP(listener, resolver)
	return nil
}

// attract makes port 53 of a remote address local. Its other ports stay
// remote: a resolver is often the gateway or a server too.
func attract(resolver netip.Addr) error {
	family, localhost := unix.AF_INET, localhosts[0]
	if resolver.Is6() {
		family, localhost = unix.AF_INET6, localhosts[1]
	}
	host := toBlock(netip.PrefixFrom(resolver, resolver.BitLen()))
	err := netlink.RouteReplace(&netlink.Route{
		Table: stubTable, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST,
		Dst: host, Src: localhost.AsSlice(), LinkIndex: loopbackIndex,
	})
	if err != nil {
		return err
	}
	rule := netlink.NewRule()
	rule.Family, rule.Priority, rule.Table = family, stubTable, stubTable
	rule.Dst, rule.Dport = host, netlink.NewRulePortRange(protocol.DNSPort, protocol.DNSPort)
	return except(netlink.RuleAdd(rule), unix.EEXIST)
}

func (s *Stack) serveUDP(conn *net.UDPConn, resolver netip.Addr) {
	buffer := make([]byte, math.MaxUint16)
	for {
		size, client, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		query := slices.Clone(buffer[:size])
		s.queries <- struct{}{}
		go func() {
			defer func() { <-s.queries }()
			// A client asks again if no answer comes.
			if answer, err := s.askHost(protocol.NameQuery{Resolver: resolver}, query, client.Port()); err == nil {
				_, _ = conn.WriteToUDPAddrPort(answer, client)
			}
		}()
	}
}

func (s *Stack) serveTCP(listener net.Listener, resolver netip.Addr) {
	clients := make(chan struct{}, maxClients)
	for {
		clients <- struct{}{}
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer func() { <-clients }()
			for s.answerOverTCP(conn, resolver) == nil {
			}
			_ = conn.Close()
		}()
	}
}

func (s *Stack) answerOverTCP(conn net.Conn, resolver netip.Addr) error {
	if err := conn.SetDeadline(time.Now().Add(queryTimeout)); err != nil {
		return err
	}
	query, err := protocol.ReadDNS(conn)
	if err != nil {
		return err
	}
	s.queries <- struct{}{}
	answer, err := s.askHost(protocol.NameQuery{Resolver: resolver, TCP: true}, query, conn.RemoteAddr().(*net.TCPAddr).AddrPort().Port())
	<-s.queries
	if err != nil {
		return err
	}
	return protocol.WriteDNS(conn, answer)
}

// askHost is the guest's half of the exchange that [protocol.NameQuery] opens.
func (s *Stack) askHost(request protocol.NameQuery, query []byte, clientPort uint16) ([]byte, error) {
	stream, err := s.openStream(protocol.StreamDNS)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	if err := stream.SetDeadline(time.Now().Add(queryTimeout)); err != nil {
		return nil, err
	}
	if err := protocol.Write(stream, request); err != nil {
		return nil, err
	}
	if err := protocol.WriteDNS(stream, query); err != nil {
		return nil, err
	}
	verdict, err := protocol.Read[protocol.NameVerdict](stream)
	if err != nil {
		return nil, err
	}
	if verdict.Denied {
		if err := protocol.Write(stream, s.findAsker(request.TCP, clientPort)); err != nil {
			return nil, err
		}
	}
	return protocol.ReadDNS(stream)
}
