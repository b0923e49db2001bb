package netconf

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// patience bounds every wait. Nothing should come near it.
const patience = 30 * time.Second

func must[Value any](value Value, err error) Value {
	if err != nil {
		panic(err)
	}
	return value
}

var check = unit.Check

// namespace is a network namespace that a test made.
type namespace struct{ unit.Netns }

func newNamespace(t *testing.T) (made namespace) {
	t.Helper()
	if os.Getuid() != 0 {
		t.Skip("making network namespaces needs root")
	}
	made = namespace{unit.NewNetns(t)}
	t.Cleanup(func() { _ = made.Close() })
	return made
}

func (n namespace) dial(t *testing.T, transport, address string) (conn net.Conn) {
	t.Helper()
	n.Do(func() { conn = must(net.DialTimeout(transport, address, patience)) })
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (n namespace) listen(t *testing.T, address string) (listener net.Listener) {
	n.Do(func() { listener = must(net.Listen("tcp", address)) })
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// guest is a Stack whose NIC is one end of a veth. The world has the other.
type guest struct {
	*Stack
	agent, container, world namespace
	// streams gets the host's end of each stream that the stack opens.
	streams chan net.Conn
}

func newGuest(t *testing.T) *guest {
	t.Helper()
	g := &guest{agent: newNamespace(t), container: newNamespace(t), world: newNamespace(t), streams: make(chan net.Conn, 1)}
	g.agent.IP(t, fmt.Sprintf("link add eth0 type veth peer name wire mtu 9000 netns /proc/%d/fd/%d", os.Getpid(), g.world.Fd()))
	g.world.IP(t, "address add 10.0.0.1/24 dev wire", "address add fd00::1/64 dev wire nodad", "link set wire up")
	g.Stack = New(func(protocol.StreamKind) (net.Conn, error) {
		ours, theirs := net.Pipe()
		g.streams <- theirs
		return ours, theirs.SetDeadline(time.Now().Add(patience))
	})
	return g
}

func (g *guest) apply(t *testing.T, wanted protocol.Network) {
	t.Helper()
	g.agent.Do(func() { check(t, g.Apply(g.container.File, wanted)) })
}

// accept returns the host's end of the next stream.
func (g *guest) accept(t *testing.T) (stream net.Conn) {
	t.Helper()
	select {
	case stream = <-g.streams:
	case <-time.After(patience):
		t.Fatal("nothing reached the host")
	}
	return stream
}

func (g *guest) has(t *testing.T, present, absent []string) {
	t.Helper()
	state := g.container.IP(t, "link", "address", "route show table all", "neighbour")
	for _, text := range slices.Concat(present, absent) {
		if strings.Contains(state, text) != slices.Contains(present, text) {
			t.Errorf("%q is wrongly there or missing in %s", text, state)
		}
	}
}

func route(destination, gateway, over string) protocol.Route {
	via, _ := netip.ParseAddr(gateway)
	made := protocol.Route{Destination: netip.MustParsePrefix(destination), Gateway: via, Interface: over, Type: unix.RTN_UNICAST}
	if gateway == "" {
		made.Scope = unix.RT_SCOPE_LINK
	}
	return made
}

func oneNetwork() protocol.Network {
	return protocol.Network{
		Interfaces: []protocol.Interface{{
			Name: "eth0", MAC: protocol.MAC{2, 0, 0, 0, 0, 2}, MTU: 1400,
			Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.0.2/24"), netip.MustParsePrefix("fd00::2/64")},
		}},
		Routes: []protocol.Route{
			route("0.0.0.0/0", "10.0.0.1", "eth0"), route("10.0.0.0/24", "", "eth0"),
			route("::/0", "fd00::1", "eth0"), route("fd00::/64", "", "eth0"),
		},
	}
}

func TestAddressesWorkAtOnce(t *testing.T) {
	g := newGuest(t)
	g.apply(t, oneNetwork())
	g.has(t, []string{"mtu 1400", "02:00:00:00:00:02", "default via 10.0.0.1", "default via fd00::1"}, []string{"tentative", "fe80:", "NOARP"})
	for _, address := range []string{"10.0.0.1:80", "[fd00::1]:80"} {
		g.world.listen(t, address)
		g.container.dial(t, "tcp", address)
	}
	if addresses := g.agent.IP(t, "address show dev "+nicName); addresses != "" {
		t.Errorf("the NIC has addresses: %s", addresses)
	}
}

func TestApplyFollowsChanges(t *testing.T) {
	g := newGuest(t)
	g.apply(t, oneNetwork())
	g.container.IP(t, "route add 192.0.2.0/24 via 10.0.0.7")

	// The second network is shaped like Calico's, and takes the default route.
	two := oneNetwork()
	two.Interfaces = append(two.Interfaces, protocol.Interface{
		Name: "eth1", MAC: protocol.MAC{2, 0, 0, 0, 1, 2}, MTU: 9000,
		Addresses:  []netip.Prefix{netip.MustParsePrefix("10.0.1.2/32")},
		Neighbours: []protocol.Neighbour{{Address: netip.MustParseAddr("10.9.9.9"), MAC: protocol.MAC{2, 9, 9, 9, 9, 9}}},
	})
	two.Routes[0] = route("0.0.0.0/0", "10.9.9.9", "eth1")
	two.Routes = append(two.Routes, route("10.9.9.9/32", "", "eth1"), route("203.0.113.0/24", "fd00::1", "eth0"),
		protocol.Route{Destination: netip.MustParsePrefix("198.51.100.0/24"), Type: unix.RTN_BLACKHOLE})
	added := []string{"mtu 9000", "10.0.1.2/32", "default via 10.9.9.9", "02:09:09:09:09:09 PERMANENT", "blackhole", "via inet6 fd00::1"}
	first := []string{"default via 10.0.0.1"}
	for range 2 {
		g.apply(t, two)
		g.has(t, added, first)
	}
	g.apply(t, oneNetwork())
	g.has(t, append(first, "192.0.2.0/24 via 10.0.0.7"), added)

	renumbered := oneNetwork()
	renumbered.Interfaces[0].Addresses[0], renumbered.Interfaces[0].MTU = netip.MustParsePrefix("10.0.0.3/24"), 1300
	g.apply(t, renumbered)
	g.has(t, append(first, "10.0.0.3/24", "mtu 1300"), []string{"10.0.0.2/24"})

	replaced := oneNetwork()
	replaced.Interfaces[0].MAC[5] = 9
	g.apply(t, replaced)
	g.has(t, append(first, "02:00:00:00:00:09", "fd00::2/64"), []string{"10.0.0.3/24"})

	g.apply(t, protocol.Network{})
	g.has(t, nil, []string{"eth0"})
}

func TestIPv6TurnedOff(t *testing.T) {
	g := newGuest(t)
	g.container.Do(func() { check(t, os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0)) })
	g.apply(t, withResolvers("2001:db8::53"))
	g.has(t, []string{"default via 10.0.0.1"}, []string{"fd00:"})
}

func TestStubTakesQueries(t *testing.T) {
	g := newGuest(t)
	wanted := withResolvers("127.0.0.11", "10.0.0.1", "192.0.2.53", "fd00::1", "::1")
	g.apply(t, wanted)
	// Only port 53 is taken.
	g.world.listen(t, "10.0.0.1:80")
	g.container.dial(t, "tcp", "10.0.0.1:80")

	self := protocol.Asker{PID: os.Getpid(), Command: strings.TrimSpace(string(must(os.ReadFile("/proc/self/comm"))))}
	ask := func(want protocol.NameQuery, denied bool) {
		t.Helper()
		client := g.container.dial(t, map[bool]string{false: "udp", true: "tcp"}[want.TCP], netip.AddrPortFrom(want.Resolver, 53).String())
		prefix := map[bool]string{true: "\x00\x06"}[want.TCP]
		must(client.Write([]byte(prefix + "query?")))
		stream := g.accept(t)
		if got, query := must(protocol.Read[protocol.NameQuery](stream)), must(protocol.ReadDNS(stream)); got != want || string(query) != "query?" {
			t.Fatalf("the host got %+v and %q, want %+v", got, query, want)
		}
		check(t, protocol.Write(stream, protocol.NameVerdict{Denied: denied}))
		if denied {
			if asker := must(protocol.Read[protocol.Asker](stream)); asker != self {
				t.Errorf("%+v was laid to %+v, want %+v", want, asker, self)
			}
		}
		check(t, protocol.WriteDNS(stream, []byte("answer")))
		answer := make([]byte, len(prefix+"answer"))
		if must(io.ReadFull(client, answer)); string(answer) != prefix+"answer" {
			t.Errorf("%+v was answered %q", want, answer)
		}
	}
	for _, resolver := range wanted.Resolvers {
		ask(protocol.NameQuery{Resolver: resolver}, false)
		ask(protocol.NameQuery{Resolver: resolver}, true)
		ask(protocol.NameQuery{Resolver: resolver, TCP: true}, true)
	}
	// A denied name is reported even where there is no network.
	g.apply(t, protocol.Network{Resolvers: wanted.Resolvers})
	for _, resolver := range wanted.Resolvers {
		ask(protocol.NameQuery{Resolver: resolver}, true)
	}
}

func (g *guest) forward(t *testing.T, request protocol.ForwardRequest) (stream net.Conn, connected bool) {
	stream, theirs := net.Pipe()
	go g.Forward(theirs)
	check(t, errors.Join(stream.SetDeadline(time.Now().Add(patience)), protocol.Write(stream, request)))
	return stream, must(protocol.Read[protocol.ForwardReply](stream)).Connected
}

func TestForward(t *testing.T) {
	g := newGuest(t)
	g.apply(t, protocol.Network{})
	for port, address := range map[uint16]string{80: "127.0.0.1:80", 81: "[::1]:81"} {
		listener := g.container.listen(t, address)
		stream, connected := g.forward(t, protocol.ForwardRequest{Port: port})
		if !connected {
			t.Fatalf("no connection to %s", address)
		}
		server := must(listener.Accept())
		must(server.Write([]byte(address)))
		check(t, server.Close())
		if got := must(io.ReadAll(stream)); string(got) != address {
			t.Errorf("%s sent %q", address, got)
		}
	}
	stream, connected := g.forward(t, protocol.ForwardRequest{Port: 82})
	if _, err := stream.Read(make([]byte, 1)); connected || !errors.Is(err, io.EOF) {
		t.Errorf("a closed port gave %t, %v", connected, err)
	}
}
