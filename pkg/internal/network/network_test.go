package network

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

func TestTrafficPassesBothWays(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plugInternet()
	s.plug(1)
	s.join(JoinOptions{})
	s.join(JoinOptions{}) // as by a second start, after the first was killed
	for _, address := range []string{"203.0.113.1:80", "[2001:db8::1]:80", "10.0.1.1:80", "[fd00:1::1]:80"} {
		s.world.echo(address)
		s.guest.reaches(t, "tcp", address, 4<<20)
		s.guest.reaches(t, "udp", address, 5000) // in fragments
	}
	s.world.IP(t, "neighbour flush all")
	for _, address := range []string{"10.0.0.2:80", "[fd00::2]:80", "10.0.1.2:80", "[fd00:1::2]:80"} {
		s.guest.echo(address)
		s.world.reaches(t, "tcp", address, 4<<20)
		s.world.reaches(t, "udp", address, 100)
	}
}

func TestGuestIsToldTheNamespace(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plug(0)
	s.host.IP(t, "address flush dev eth0 to ::/0", "route add default via 10.0.0.1 metric 5 mtu 1300", "route add blackhole 192.0.2.0/24",
		"neighbour add 10.0.0.9 lladdr 02:00:00:00:00:09 dev eth0", "link add down0 type veth peer name down1")
	s.join(JoinOptions{Resolvers: []netip.Addr{dockerResolver, netip.MustParseAddr("10.0.0.1")}})
	want := protocol.Network{
		Interfaces: []protocol.Interface{{
			Name: "eth0", MAC: protocol.MAC{2, 0, 0, 0, 0, 2}, MTU: 1400,
			Addresses:  []netip.Prefix{netip.MustParsePrefix("10.0.0.2/24")},
			Neighbours: []protocol.Neighbour{{Address: netip.MustParseAddr("10.0.0.9"), MAC: protocol.MAC{2, 0, 0, 0, 0, 9}}},
		}},
		Routes: []protocol.Route{
			{
				Destination: netip.MustParsePrefix("0.0.0.0/0"), Interface: "eth0", Gateway: netip.MustParseAddr("10.0.0.1"),
				Metric: 5, MTU: 1300, Type: unix.RTN_UNICAST, Origin: unix.RTPROT_BOOT,
			},
			{
				Destination: netip.MustParsePrefix("10.0.0.0/24"), Interface: "eth0", Source: netip.MustParseAddr("10.0.0.2"),
				Type: unix.RTN_UNICAST, Scope: unix.RT_SCOPE_LINK, Origin: unix.RTPROT_KERNEL,
			},
			{Destination: netip.MustParsePrefix("192.0.2.0/24"), Type: unix.RTN_BLACKHOLE, Origin: unix.RTPROT_BOOT},
		},
		Resolvers: []netip.Addr{dockerResolver},
	}
	s.guestHas(fmt.Sprintf("%+v", want), func(got protocol.Network) bool { return reflect.DeepEqual(got, want) })
}

func TestBroadcastStaysInItsNetwork(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plug(0)
	s.plug(1)
	s.join(JoinOptions{})
	first, second := s.guest.packetSocket("eth0"), s.guest.packetSocket("eth1")
	broadcast, secondMAC := bytes.Repeat([]byte{0xff}, 6), []byte{2, 0, 0, 0, 1, 2}
	send := func(device string, to []byte, text string) {
		must(s.world.packetSocket(device).Write(slices.Concat(to, []byte{2, 0, 0, 0, 0, 1, 0x88, 0xb5}, []byte(text))))
	}
	send("world0", secondMAC, "network 0 only")
	send("world0", broadcast, "network 0 only")
	awaitFrame(t, first, "network 0 only", anyFrame)
	send("world1", broadcast, "the end")
	awaitFrame(t, second, "the end", func(frame []byte) bool { return !bytes.Contains(frame, []byte("network 0 only")) })
}

func TestConnectAndDisconnectWhileRunning(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plug(0)
	s.join(JoinOptions{})
	s.world.echo(":80")
	lasting := must(s.guest.dial("tcp", "10.0.0.1:80"))
	for range 2 {
		s.plug(1)
		s.guestHas("eth1 and Docker's resolver", func(n protocol.Network) bool {
			return len(n.Interfaces) == 2 && len(n.Interfaces[1].Addresses) == 2 && slices.Contains(n.Resolvers, dockerResolver)
		})
		s.guest.reaches(t, "tcp", "10.0.1.1:80", 100)
		s.host.IP(t, "link delete eth1")
		s.guestHas("the removal of eth1", func(n protocol.Network) bool { return len(n.Interfaces) == 1 })
		s.guest.IP(t, "link delete eth1")
		echoes(t, lasting, 100)
	}
}

func TestNoNetworkCostsNothing(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.join(JoinOptions{Resolvers: []netip.Addr{netip.MustParseAddr("192.0.2.53")}})
	if tap := must(net.InterfaceByName(TapName)); s.configures != 0 || s.rules.conn != nil || tap.Flags&net.FlagUp != 0 {
		t.Errorf("%d calls to the guest, rules %v, tap %v", s.configures, s.rules.conn, tap.Flags)
	}
}

func TestUnsupportedInterfaceIsRefusedByName(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.host.IP(t, "tuntap add vpn0 mode tun", "link set vpn0 up")
	if err := s.Join(context.Background(), JoinOptions{}); err == nil || !strings.Contains(err.Error(), "vpn0") {
		t.Errorf("got %v, want an error that names vpn0", err)
	}
}

// The resolver is shaped like Docker's: it listens in the container's
// namespace, and asks upstream from there, with the guest's own address.
func TestLoopbackResolver(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.plugInternet()
	upstreams := map[uint16]string{dns.TypeA: "203.0.113.1:53", dns.TypeAAAA: "[2001:db8::1]:53"}
	for _, upstream := range upstreams {
		s.world.serveDNS(upstream, zone("db.test. A 192.0.2.7", "db.test. AAAA 2001:db8::7"))
	}
	s.host.serveDNS("127.0.0.11:53", func(w dns.ResponseWriter, query *dns.Msg) {
		client := dns.Client{Net: w.LocalAddr().Network(), Timeout: patience}
		if reply, _, err := client.Exchange(query, upstreams[query.Question[0].Qtype]); err == nil {
			_ = w.WriteMsg(reply)
		}
	})
	dead := netip.MustParseAddr("127.0.0.12")
	s.join(JoinOptions{Resolvers: []netip.Addr{dockerResolver, dead}})
	for _, tcp := range []bool{false, true} {
		s.resolves(protocol.NameQuery{Resolver: dockerResolver, TCP: tcp}, "db.test.", "192.0.2.7")
		s.resolves(protocol.NameQuery{Resolver: dockerResolver, TCP: tcp}, "db.test.", "2001:db8::7")
	}
	if reply, err := s.query(protocol.NameQuery{Resolver: dead}, "db.test.", dns.TypeA); err != nil || reply.Rcode != dns.RcodeServerFailure {
		t.Errorf("a resolver that is down gave %v, %v", reply, err)
	}
	if reply, err := s.query(protocol.NameQuery{Resolver: netip.MustParseAddr("203.0.113.1")}, "db.test.", dns.TypeA); err == nil {
		t.Errorf("the guest chose a resolver of its own, and got %v", reply)
	}
}

func TestPortForward(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.join(JoinOptions{Pod: true})
	s.guest.echo("127.0.0.1:8080")
	go s.serveForwards()
	conn := must(s.host.dial("tcp", "127.0.0.1:8080"))
	echoes(t, conn, 1<<20)
	must(conn.Write([]byte("last")))
	check(t, conn.(*net.TCPConn).CloseWrite())
	if rest, err := io.ReadAll(conn); string(rest) != "last" || err != nil {
		t.Errorf("after a half-close came %q, %v", rest, err)
	}
	conn, err := s.host.dial("tcp", "127.0.0.1:8081")
	if err == nil {
		_, err = io.ReadAll(conn)
	}
	if !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("a closed port gave %v, want a reset", err)
	}
}

func TestKilledSandboxLeavesNothing(t *testing.T) {
	const victimVariable = "CSBX_TEST_VICTIM"
	if !isolated(t) {
		return
	}
	config := Config{Configure: func(context.Context, protocol.Network) error { return nil }}
	if os.Getenv(victimVariable) != "" {
		check(t, must(Open(config)).Join(context.Background(), JoinOptions{Pod: true}))
		fmt.Println("joined")
		_, _ = io.ReadAll(os.Stdin)
		return
	}
	unit.CurrentNetns().IP(t, "link add eth0 up type veth peer name peer0")
	hasTap := func() bool { _, err := net.InterfaceByName(TapName); return err == nil }
	hasTable := func(table nft.Table) bool {
		conn, batch := must(nft.Dial()), &nft.Batch{}
		defer conn.Close()
		batch.Flush(table)
		return !errors.Is(conn.Commit(batch), unix.ENOENT)
	}
	tables := []nft.Table{wireTable, stackTable, forwardTable}

	// The second victim finds the tap that the first one left.
	for range 2 {
		victim := exec.Command("/proc/self/exe", os.Args[1:]...)
		victim.Env = append(os.Environ(), victimVariable+"=1")
		must(victim.StdinPipe())
		output := must(victim.StdoutPipe())
		check(t, victim.Start())
		if line, err := bufio.NewReader(output).ReadString('\n'); line != "joined\n" {
			t.Fatalf("the victim said %q, %v", line, err)
		}
		if _, err := Open(config); !errors.Is(err, errInUse) {
			t.Errorf("a second sandbox got %v", err)
		}
		check(t, Cleanup("/proc/self/ns/net"))
		if !hasTap() || slices.ContainsFunc(tables, func(table nft.Table) bool { return !hasTable(table) }) {
			t.Error("the running sandbox lacks its tap or a table")
		}
		check(t, victim.Process.Kill())
		_ = victim.Wait()
		if slices.ContainsFunc(tables, hasTable) {
			t.Error("a table outlived its sandbox")
		}
	}
	for _, path := range []string{"/proc/self/ns/net", "/proc/self/ns/net", t.TempDir() + "/gone", "/dev/null"} {
		check(t, Cleanup(path))
		if hasTap() {
			t.Error("the tap outlived Cleanup")
		}
	}
}
