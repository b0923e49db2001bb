package netconf

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// answerAsHost answers every query that reaches the host with what answer returns.
func (g *guest) answerAsHost(answer func(query string) string) {
	go func() {
		for stream := range g.streams {
			go func() {
				defer stream.Close()
				must(protocol.Read[protocol.NameQuery](stream))
				text := answer(string(must(protocol.ReadDNS(stream))))
				_ = errors.Join(protocol.Write(stream, protocol.NameVerdict{}), protocol.WriteDNS(stream, []byte(text)))
			}()
		}
	}()
}

// serveNames answers "workload" at port 53 of an address, with no SO_REUSEADDR.
func (n namespace) serveNames(t *testing.T, version, address string) (stop func()) {
	t.Helper()
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return control(raw, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0) })
	}}
	var packets net.PacketConn
	var listener net.Listener
	var udpErr, tcpErr error
	n.Do(func() {
		packets, udpErr = config.ListenPacket(context.Background(), "udp"+version, address+":53")
		listener, tcpErr = config.Listen(context.Background(), "tcp"+version, address+":53")
	})
	check(t, errors.Join(udpErr, tcpErr))
	go func() {
		for {
			_, client, err := packets.ReadFrom(make([]byte, 512))
			if err != nil {
				return
			}
			_, _ = packets.WriteTo([]byte("workload"), client)
		}
	}()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = protocol.ReadDNS(conn)
			_ = protocol.WriteDNS(conn, []byte("workload"))
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	return func() { check(t, errors.Join(packets.Close(), listener.Close())) }
}

func (n namespace) wantAnswers(t *testing.T, want string, servers ...string) {
	t.Helper()
	for _, server := range servers {
		udp, tcp := n.dial(t, "udp", server+":53"), n.dial(t, "tcp", server+":53")
		must(udp.Write([]byte("query")))
		check(t, protocol.WriteDNS(tcp, []byte("query")))
		buffer := make([]byte, 1<<16)
		size, udpErr := udp.Read(buffer)
		answer, tcpErr := protocol.ReadDNS(tcp)
		if string(buffer[:size]) != want || string(answer) != want {
			t.Errorf("%s answered %.20q (%v) over UDP and %.20q (%v) over TCP, want %.20q", server, buffer[:size], udpErr, answer, tcpErr, want)
		}
		check(t, tcp.Close())
	}
}

func withResolvers(addresses ...string) protocol.Network {
	network := oneNetwork()
	for _, address := range addresses {
		network.Resolvers = append(network.Resolvers, netip.MustParseAddr(address))
	}
	return network
}

func TestTheWorkloadCanServePort53(t *testing.T) {
	long := strings.Repeat("host", 1000)
	resolvers := []string{"127.0.0.11", "10.0.0.1", "[fd00::1]"}
	for name, listen := range map[string][][2]string{"each version": {{"4", "0.0.0.0"}, {"6", "[::]"}}, "both in one": {{"", "[::]"}}} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t)
			g.answerAsHost(func(string) string { return long })
			g.apply(t, withResolvers("127.0.0.11", "10.0.0.1", "fd00::1", "127.0.0.1", "::1"))
			var stops []func()
			for _, at := range listen {
				stops = append(stops, g.container.serveNames(t, at[0], at[1]))
			}
			g.container.wantAnswers(t, long, resolvers...)
			g.container.wantAnswers(t, "workload", "127.0.0.1", "[::1]", "10.0.0.2", "[fd00::2]")
			g.world.wantAnswers(t, "workload", "10.0.0.2", "[fd00::2]")
			for _, stop := range stops {
				stop()
			}
			g.container.wantAnswers(t, long, "127.0.0.1", "[::1]")
		})
	}
}

// Docker adds its resolver when a running container is connected to a network.
func TestAStubCanFollowTheWorkloadsServer(t *testing.T) {
	g := newGuest(t)
	g.answerAsHost(func(string) string { return "host" })
	g.apply(t, oneNetwork())
	defer g.container.serveNames(t, "4", "0.0.0.0")()
	g.apply(t, withResolvers("127.0.0.11"))
	g.container.wantAnswers(t, "host", "127.0.0.11")
	g.container.wantAnswers(t, "workload", "127.0.0.1")
}

func TestSilentClientsMakeRoom(t *testing.T) {
	g := newGuest(t)
	g.answerAsHost(func(string) string { return "host" })
	g.apply(t, withResolvers("127.0.0.11"))
	for range maxClients + 10 {
		g.container.dial(t, "tcp", "127.0.0.11:53")
	}
	g.container.wantAnswers(t, "host", "127.0.0.11")
}

func TestAQueryIsDroppedOnceItsClientHasGivenUp(t *testing.T) {
	g := newGuest(t)
	s := &stub{stack: g.Stack, resolver: netip.MustParseAddr("127.0.0.11")}
	for range protocol.MaxNameQueries {
		g.queries <- struct{}{}
	}
	result := make(chan error, 1)
	go func() { _, err := s.answerOverUDP([]byte("query"), 1); result <- err }()
	select {
	case err := <-result:
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	case <-time.After(patience):
		t.Error("it still waits for its turn")
	}
}

func TestAnAbortEndsAForwardWhoseServerHangs(t *testing.T) {
	g := newGuest(t)
	g.apply(t, protocol.Network{})
	g.container.listen(t, "127.0.0.1:80")
	stream, connected := g.forward(t, protocol.ForwardRequest{Port: 80, ID: 7})
	g.forward(t, protocol.ForwardRequest{Abort: 7})
	if _, err := io.ReadAll(stream); !connected || err != nil {
		t.Errorf("got %t, %v", connected, err)
	}
}
