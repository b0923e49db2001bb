package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

// serverSandbox returns one whose guest echoes at port 8080. Beside the gateway, the
// world has a neighbour at 10.0.0.7 and fd00::7.
func serverSandbox(t *testing.T, options JoinOptions, accept []string, allow ...string) *sandbox {
	t.Helper()
	s := newSandbox(t, must(egress.Parse(allow)), func(_ *sandbox, config *Config) { config.Accept = must(egress.ParseClients(accept)) })
	s.plugInternet()
	s.world.IP(t, "address add 10.0.0.7/24 dev world0", "address add fd00::7/64 dev world0 nodad preferred_lft 0")
	s.join(options)
	s.guest.echo(":8080")
	return s
}

func (n namespace) dialFrom(transport, from, to string) (conn net.Conn, err error) {
	local := netip.MustParseAddrPort(from)
	dialer := net.Dialer{Timeout: patience, LocalAddr: net.TCPAddrFromAddrPort(local)}
	if transport == "udp" {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(local)
	}
	n.Do(func() { conn, err = dialer.Dial(transport, to) })
	if err == nil {
		err = conn.SetDeadline(deadline())
	}
	return conn, err
}

// answers reports whether the guest's echo server answers a client, or else the client is refused.
func (s *sandbox) answers(transport, from string) bool {
	s.t.Helper()
	to := "[fd00::2]:8080"
	if netip.MustParseAddrPort(from).Addr().Is4() {
		to = "10.0.0.2:8080"
	}
	conn, err := s.world.dialFrom(transport, from, to)
	if err == nil {
		defer conn.Close()
		must(conn.Write([]byte("?")))
		_, err = conn.Read(make([]byte, 1))
	}
	if err != nil && !errors.Is(err, unix.ECONNREFUSED) {
		s.t.Fatalf("%s from %s: %v", transport, from, err)
	}
	return err == nil
}

func TestWhoMayConnect(t *testing.T) {
	gateways, neighbours, node := []string{"10.0.0.1:0", "[fd00::1]:0"}, []string{"10.0.0.7:0", "[fd00::7]:0"}, []string{"203.0.113.1:0"}
	for name, c := range map[string]struct{ accept, answered []string }{
		"nobody":    {},
		"host":      {[]string{"host"}, slices.Concat(gateways, node)},
		"neighbour": {[]string{"10.0.0.4/30", "fd00::7"}, neighbours},
	} {
		t.Run(name, func(t *testing.T) {
			if !isolated(t) {
				return
			}
			s := serverSandbox(t, JoinOptions{HostAddresses: []netip.Addr{netip.MustParseAddr("203.0.113.1")}}, c.accept)
			for _, from := range slices.Concat(gateways, neighbours, node) {
				for _, transport := range []string{"tcp", "udp"} {
					if got := s.answers(transport, from); got != slices.Contains(c.answered, from) {
						t.Errorf("%s from %s is answered: %t", transport, from, got)
					}
				}
			}
		})
	}
}

func TestTheGatewayOfAMacvlanIsNotTheHost(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plugInternet()
	s.host.IP(t, "link add lan link eth0 type macvlan", "address add 10.0.9.2/24 dev lan", "link set lan up", "route add 192.0.2.0/24 via 10.0.9.1")
	got := fmt.Sprint(clients{Clients: egress.DefaultClients}.ranges(must(surveyOnce())))
	if want := "[10.0.0.1/32 fd00::1/128]"; got != want {
		t.Errorf("the host is taken to be %s, want %s", got, want)
	}
}

func TestHostAddresses(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plugInternet()
	s.world.IP(t, "route add 10.0.0.2/32 dev world0 src 203.0.113.2")
	var got []netip.Addr
	s.world.Do(func() { got = must(HostAddresses(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.host.Fd()))) })
	if want := "[203.0.113.2 fd00::1]"; fmt.Sprint(got) != want {
		t.Errorf("the host connects from %v, want %s", got, want)
	}
}

func TestOnlyRepliesGoToAClient(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := serverSandbox(t, JoinOptions{}, []string{"host"})
	s.world.reaches(t, "tcp", "10.0.0.2:8080", 4<<20)
	s.world.reaches(t, "tcp", "[fd00::2]:8080", 4<<20)
	held := must(s.world.dialFrom("tcp", "10.0.0.1:4000", "10.0.0.2:8080"))
	echoes(t, held, 100)
	echoes(t, must(s.world.dialFrom("udp", "10.0.0.1:4001", "10.0.0.2:8080")), 100)
	if s.answers("udp", "10.0.0.1:53") {
		t.Error("a resolver's answer was taken for a client's datagram")
	}
	s.world.echo("10.0.0.1:81")
	s.isDenied("10.0.0.1:81")

	capture, wire := s.world.packetSocket("world0"), s.guest.packetSocket("nic")
	send := func(transport byte, from uint16, to string, flags byte, text string) {
		source, destination := netip.AddrPortFrom(netip.MustParseAddr("10.0.0.2"), from), netip.MustParseAddrPort(to)
		// UDP has its ports where TCP does.
		header := tcpPacket(source, destination, flags, 1, 1)[20:]
		must(wire.Write(ipFrame(source.Addr().String(), destination.Addr().String(), transport, append(header, text...), nil)))
	}
	send(unix.IPPROTO_TCP, 8080, "10.0.0.1:4000", tcpSYN, "secret")
	send(unix.IPPROTO_TCP, 8081, "10.0.0.1:4000", tcpACK, "secret")
	send(unix.IPPROTO_TCP, 8080, "10.0.0.1:4001", tcpACK, "secret")
	send(unix.IPPROTO_TCP, 8080, "10.0.0.7:4000", tcpACK, "secret")
	send(unix.IPPROTO_UDP, 8080, "10.0.0.1:4000", 0, "secret")
	send(unix.IPPROTO_UDP, 8080, "10.0.0.1:53", 0, "secret")
	send(unix.IPPROTO_TCP, 8080, "10.0.0.1:4000", tcpACK, "the end")
	awaitFrame(t, capture, "the end", func(frame []byte) bool { return !slices.Equal(frame[len(frame)-6:], []byte("secret")) })
}

// A probe's connections must neither fill the set nor show as the workload's attempts.
func TestClientsThatHaveGoneLeaveNoTrace(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := serverSandbox(t, JoinOptions{}, []string{"host"})
	for _, linger := range []int{-1, 0} {
		conn := must(s.world.dial("tcp", "10.0.0.2:8080")).(*net.TCPConn)
		check(t, conn.SetLinger(linger))
		must(conn.Write(make([]byte, 50000)))
		if linger < 0 {
			check(t, conn.CloseWrite())
			must(io.ReadAll(conn))
		}
		check(t, conn.Close())
	}
	if _, err := s.world.dial("tcp", "10.0.0.2:81"); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("a closed port gave %v", err)
	}
	must(must(s.world.dial("udp", "10.0.0.2:81")).Write([]byte("?")))
	s.world.reaches(t, "udp", "10.0.0.2:8080", 100)
	s.isDenied("203.0.113.1:80") // It must be the first to be reported.

	if open := s.host.elements(t, openSet+ipv4.suffix); open != 0 {
		t.Errorf("%d connections still count as open", open)
	}
	echoes(t, must(s.world.dial("tcp", "10.0.0.2:8080")), 1)
	if open := s.host.elements(t, openSet+ipv4.suffix); open != 1 {
		t.Errorf("%d connections count as open, want 1", open)
	}
}

func TestNarrowingKeepsClientsAndCutsTheHostsServers(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := serverSandbox(t, JoinOptions{}, []string{"host"}, "10.0.0.1")
	client := must(s.world.dial("tcp", "10.0.0.2:8080"))
	accepted := make(chan net.Conn)
	s.world.serve("10.0.0.1:81", func(conn net.Conn) { accepted <- conn })
	opened := must(s.guest.dial("tcp", "10.0.0.1:81"))
	server := <-accepted
	if !s.answers("udp", "10.0.0.1:82") {
		t.Fatal("an allowed server is not heard")
	}

	go func() {
		stream := must(s.guestEnd.Accept())
		must(protocol.Read[protocol.Inquiry](stream))
		_ = stream.Close()
	}()
	check(t, s.Narrow(context.Background(), nil, must(RefusalSocket())))
	echoes(t, client, 100)
	must(server.Write([]byte("late")))
	if _, err := server.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the server of %s got %v, want a reset", opened.LocalAddr(), err)
	}
	if s.answers("udp", "10.0.0.1:82") {
		t.Error("a server's late answer kept its flow going")
	}
}
