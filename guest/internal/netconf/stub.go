package netconf

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/connlimit"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// stubTable is the routing table that leads queries to the stubs, and the
	// priority of the rules that choose it.
	stubTable     = 53
	loopbackIndex = 1

	queryTimeout = time.Minute
	// clientPatience is how long the C library waits for an answer over UDP.
	clientPatience = 5 * time.Second
	// idleGrace is how long a silent client keeps its slot while others wait.
	idleGrace = time.Second
	// maxClients bounds the TCP connections to one stub, and maxWaiting its
	// queries over UDP. Further ones wait.
	maxClients = 64
	maxWaiting = 1024
)

// stub takes the queries for a resolver, and passes them to the host. It never
// looks inside one.
type stub struct {
	stack    *Stack
	steering *steering
	resolver netip.Addr
	// own says that the workload may have a server of its own at that address.
	own bool
}

// startStub needs s.mu, and a thread in the sandbox's namespace.
func (s *Stack) startStub(resolver netip.Addr, own bool) (err error) {
	if resolver.Is6() && !hasIPv6("lo") {
		return nil // No client can ask there.
	}
	if s.steering == nil {
		if s.steering, err = startSteering(s.namespace); err != nil {
			return err
		}
	}
	if !resolver.IsLoopback() {
		if err := attract(resolver); err != nil {
			return err
		}
	}
	return (&stub{stack: s, steering: s.steering, resolver: resolver, own: own}).start()
}

func (s *stub) start() error {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		// The address may be no interface's.
		return control(raw, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1) })
	}}
	config.SetMultipathTCP(false)
	anyPort := netip.AddrPortFrom(s.resolver, 0).String()
	answers, err := openAnswers(s.resolver)
	if err != nil {
		return err
	}
	queries, err := config.ListenPacket(context.Background(), "udp", anyPort)
	if err != nil {
		return err
	}
	listener, err := config.Listen(context.Background(), "tcp", anyPort)
	if err != nil {
		return err
	}
	go s.serveUDP(queries.(*net.UDPConn), answers)
	go s.serveTCP(listener.(*net.TCPListener))
	return errors.Join(
		s.steering.add(serviceAt(unix.IPPROTO_UDP, s.resolver), queries.(*net.UDPConn)),
		s.steering.add(serviceAt(unix.IPPROTO_TCP, s.resolver), listener.(*net.TCPListener)))
}

// openAnswers returns a raw socket, since no other can send from a port that it has not bound.
func openAnswers(resolver netip.Addr) (net.PacketConn, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return control(raw, func(fd int) error {
			takeNothing := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
			err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &takeNothing)
			if resolver.Is4() {
				return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1))
			}
			// Only IPv4 lets a datagram go without a checksum.
			const checksumAt = 6
			return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1),
				unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_CHECKSUM, checksumAt))
		})
	}}
	return config.ListenPacket(context.Background(), "ip:"+strconv.Itoa(unix.IPPROTO_UDP), resolver.String())
}

// datagram puts a UDP header from port 53 before an answer.
func datagram(clientPort uint16, answer []byte) (packet []byte) {
	const headerSize = 8
	for _, field := range []uint16{protocol.DNSPort, clientPort, uint16(headerSize + len(answer)), 0} {
		packet = binary.BigEndian.AppendUint16(packet, field)
	}
	return append(packet, answer...)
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

func (s *stub) serveUDP(queries *net.UDPConn, answers net.PacketConn) {
	buffer, waiting := make([]byte, math.MaxUint16), make(chan struct{}, maxWaiting)
	for {
		waiting <- struct{}{}
		size, client, err := queries.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		query := slices.Clone(buffer[:size])
		go func() {
			defer func() { <-waiting }()
			// A client asks again if no answer comes.
			if answer, err := s.answerOverUDP(query, client.Port()); err == nil {
				_, _ = answers.WriteTo(datagram(client.Port(), answer), &net.IPAddr{IP: client.Addr().AsSlice(), Zone: client.Addr().Zone()})
			}
		}()
	}
}

func (s *stub) answerOverUDP(query []byte, clientPort uint16) ([]byte, error) {
	if server, release := s.dialWorkload(false); server != nil {
		defer release()
		// One that is bound to the other version of IP refuses.
		if answer, err := exchangeDatagram(server, query); !errors.Is(err, unix.ECONNREFUSED) {
			return answer, err
		}
	}
	select {
	case s.stack.queries <- struct{}{}:
		defer func() { <-s.stack.queries }()
		return s.stack.askHost(protocol.NameQuery{Resolver: s.resolver}, query, clientPort)
	case <-time.After(clientPatience):
		// Its client has given up, and it would only delay the queries behind it.
		return nil, os.ErrDeadlineExceeded
	}
}

func (s *stub) serveTCP(listener *net.TCPListener) {
	accept := func() (resetter, error) {
		conn, err := listener.AcceptTCP()
		return resetter{conn}, err
	}
	connlimit.Serve(connlimit.New(maxClients, idleGrace), accept, func(r resetter, slot *connlimit.Slot) { s.serveClient(r.conn, slot) })
}

// resetter closes a client's connection with a reset. The end that closes first
// keeps its port in TIME_WAIT, and the stub's is 53.
type resetter struct{ conn *net.TCPConn }

func (r resetter) Close() error { return errors.Join(r.conn.SetLinger(0), r.conn.Close()) }

func (s *stub) serveClient(conn *net.TCPConn, slot *connlimit.Slot) {
	defer conn.Close()
	if server, release := s.dialWorkload(true); server != nil {
		defer release()
		if server.SetDeadline(time.Now().Add(queryTimeout)) == nil && conn.SetDeadline(time.Now().Add(queryTimeout)) == nil {
			protocol.Splice(conn, halfCloser{server})
		}
		return
	}
	var err error
	for err == nil {
		err = s.answerOverTCP(conn, slot)
	}
	if !errors.Is(err, io.EOF) {
		_ = resetter{conn}.Close()
	}
}

func (s *stub) answerOverTCP(conn net.Conn, slot *connlimit.Slot) error {
	if err := conn.SetDeadline(time.Now().Add(queryTimeout)); err != nil {
		return err
	}
	query, err := protocol.ReadDNS(conn)
	if err != nil {
		return err
	}
	slot.Busy()
	s.stack.queries <- struct{}{}
	answer, err := s.stack.askHost(protocol.NameQuery{Resolver: s.resolver, TCP: true}, query, conn.RemoteAddr().(*net.TCPAddr).AddrPort().Port())
	<-s.stack.queries
	slot.Idle() // So is a client that does not read its answer.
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
