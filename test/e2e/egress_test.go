package e2e

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

// capture returns a function that gives all the frames that a device has received since.
func (n netns) capture(device string) func() [][]byte {
	const everyProtocol = unix.ETH_P_ALL << 8 // in network byte order
	var fd int
	n.do(func() error {
		link, err := net.InterfaceByName(device)
		if err != nil {
			return err
		}
		if fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		n.t.Cleanup(func() { _ = unix.Close(fd) })
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20),
			unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
			unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: link.Index}))
	})
	return func() (frames [][]byte) {
		for {
			frame := make([]byte, 2048)
			if _, err := unix.Read(fd, frame); err != nil {
				return frames
			}
			frames = append(frames, frame)
		}
	}
}

// describeFrame says what a frame is for, in a form that a test can list.
func describeFrame(frame []byte) string {
	var to netip.Addr
	var transport byte
	var body []byte
	switch packet := frame[14:]; binary.BigEndian.Uint16(frame[12:]) {
	case unix.ETH_P_ARP:
		return "ARP for " + netip.AddrFrom4([4]byte(packet[24:])).String()
	case unix.ETH_P_IP:
		to, transport, body = netip.AddrFrom4([4]byte(packet[16:])), packet[9], packet[20:]
	case unix.ETH_P_IPV6:
		to, transport, body = netip.AddrFrom16([16]byte(packet[24:])), packet[6], packet[40:]
	default:
		return "unknown"
	}
	address := netip.AddrPortFrom(to, binary.BigEndian.Uint16(body[2:]))
	var query dns.Msg
	switch {
	case transport == unix.IPPROTO_TCP:
		return "TCP to " + address.String()
	case transport == unix.IPPROTO_UDP && address.Port() == 53 && query.Unpack(body[8:]) == nil && len(query.Question) == 1:
		return "query for " + query.Question[0].Name
	case transport == unix.IPPROTO_ICMPV6 && (body[0] == 135 || body[0] == 136),
		transport == unix.IPPROTO_HOPOPTS && body[8] == 143:
		return "NDP or MLD"
	}
	return "packet to " + to.String()
}

func expectEvents(t *testing.T, b *fixture.Bundle, want ...protocol.Event) {
	t.Helper()
	report := fixture.Decode[struct{ Events []protocol.Event }](t, b.Must("report", b.ID))
	for _, event := range want {
		if !slices.ContainsFunc(report.Events, func(got protocol.Event) bool {
			return got.Kind == event.Kind && got.Detail == event.Detail && got.Command == event.Command
		}) {
			t.Errorf("the report lacks %+v: %+v", event, report.Events)
		}
	}
}

// The workload is root, with raw sockets, its own network to reconfigure and
// no seccomp filter.
func TestEgress(t *testing.T) {
	b := fixture.Shell(t, `
		for url in web.test web6.test secret.test web.test:81 203.0.113.2 [2001:db8::2]; do
			/bin/wget -qO- "http://$url/" 2>/dev/null || echo "$url failed"
		done
		exec 2>/dev/null
		nslookup secret.test 203.0.113.1 >&2 &
		ping -c1 -W1 203.0.113.1 >&2 &
		ping -c1 -W1 2001:db8::2 >&2 &
		wait
		ip link set eth0 arp on && ip address add 10.0.0.9/24 dev eth0
		arping -c1 -w1 -I eth0 10.0.0.77 | grep -o '^Sent [1-9]' | cut -c1-4
		ping -c1 -W1 -I 10.0.0.9 10.0.0.78 >&2 || echo done`)
	b.Spec.Linux.Seccomp = nil
	b.Grant("CAP_NET_ADMIN")
	b.Flags = []string{"--allow-egress", "web.test:80", "--allow-egress", "web6.test:80"}
	w := wire(t, b, "10.0.0.1")
	w.world.serveNames("10.0.0.1:53", testHosts)
	captured := w.world.capture("world0")

	if got, want := b.Run(), "hello\nhello\nsecret.test failed\nweb.test:81 failed\n203.0.113.2 failed\n[2001:db8::2] failed\nSent\ndone\n"; got.Stdout != want {
		t.Errorf("got %v\nwant %s", got, want)
	}
	var seen []string
	for _, frame := range captured() {
		if seen = append(seen, describeFrame(frame)); bytes.Contains(frame, []byte("secret")) {
			t.Errorf("a denied name left: %x", bytes.TrimRight(frame, "\x00"))
		}
	}
	slices.Sort(seen)
	want := []string{"ARP for 10.0.0.1", "NDP or MLD", "TCP to 203.0.113.1:80", "TCP to [2001:db8::1]:80", "query for web.test.", "query for web6.test."}
	if seen = slices.Compact(seen); !slices.Equal(seen, want) {
		t.Errorf("the capture shows %q, want %q", seen, want)
	}
	expectEvents(t, b,
		protocol.Event{Kind: protocol.EventName, Detail: "secret.test", Command: "wget"},
		protocol.Event{Kind: protocol.EventAddress, Detail: "203.0.113.1:81", Command: "wget"},
		protocol.Event{Kind: protocol.EventAddress, Detail: "[2001:db8::2]:80", Command: "wget"},
		protocol.Event{Kind: protocol.EventAddress, Detail: "203.0.113.1"})
}

func TestEgressWithNoNetwork(t *testing.T) {
	b := fixture.Shell(t, "/bin/wget -q http://203.0.113.2/; /bin/wget -q http://secret.test/")
	b.Flags = []string{"--allow-egress", "web.test"}
	if got := b.Run(); got.Status != 1 {
		t.Errorf("got %v, want wget's failure", got)
	}
	expectEvents(t, b,
		protocol.Event{Kind: protocol.EventAddress, Detail: "203.0.113.2:80", Command: "wget"},
		protocol.Event{Kind: protocol.EventName, Detail: "secret.test", Command: "wget"})
}
