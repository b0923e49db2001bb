package network

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

// isRefused checks that a connection fails by an answer, not by a timeout.
func (s *sandbox) isRefused(transport, address string) {
	s.t.Helper()
	conn, err := s.guest.dial(transport, address)
	if err == nil {
		must(conn.Write([]byte("secret")))
		_, err = conn.Read(make([]byte, 1))
	}
	if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.EHOSTUNREACH) && !errors.Is(err, unix.EACCES) {
		s.t.Fatalf("%s to %s gave %v, want a refusal", transport, address, err)
	}
}

func (s *sandbox) isDenied(address string) {
	s.t.Helper()
	s.isRefused("tcp", address)
	s.isRefused("udp", address)
	s.reports(protocol.Event{Kind: protocol.EventAddress, Detail: address})
}

func TestAllowedAddresses(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, must(egress.Parse([]string{"203.0.113.0/31:80", "[2001:db8::1]:80", "203.0.113.2", "[2001:db8::2]", "10.0.1.1", "[fd00:1::1]"})))
	s.plugInternet()
	s.plug(1)
	s.join(JoinOptions{})
	for _, address := range []string{"203.0.113.1:80", "[2001:db8::1]:80", "203.0.113.2:81", "[2001:db8::2]:81", "10.0.1.1:82", "[fd00:1::1]:82"} {
		s.world.echo(address)
		s.guest.reaches(t, "tcp", address, 4<<20)
		s.guest.reaches(t, "udp", address, 1000)
	}
	for _, address := range []string{"203.0.113.1:81", "[2001:db8::1]:81", "203.0.113.3:80", "[2001:db8::3]:80", "203.0.113.2:53", "[2001:db8::2]:53", "10.0.0.1:80"} {
		s.world.echo(address)
		s.isDenied(address)
	}

	ping := must(s.guest.dial("ip4:icmp", "203.0.113.2"))
	must(ping.Write([]byte{8, 0, 0xf7, 0xff, 0, 0, 0, 0}))
	must(ping.Read(make([]byte, 100)))

	// A client is answered only if the guest may send to it.
	s.guest.echo(":8080")
	s.world.reaches(t, "tcp", "10.0.1.2:8080", 100)
	if _, err := s.world.dial("tcp", "10.0.0.2:8080"); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("a client that is not allowed got %v", err)
	}
}

func TestAllowedNames(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, must(egress.Parse([]string{"one.test:82", "*.any.test:81", "*.any.test:82"})))
	s.plugInternet()
	records := []string{"one.test. A 203.0.113.1", "one.test. AAAA 2001:db8::1", "a.any.test. A 203.0.113.2", "secret.test. A 203.0.113.3"}
	for i := range 100 {
		records = append(records, fmt.Sprint("many.any.test. A 198.51.100.", i))
	}
	s.world.serveDNS("10.0.0.1:53", zone(records...))
	s.world.echo(":82")
	s.world.echo(":81")
	resolver := protocol.NameQuery{Resolver: netip.MustParseAddr("10.0.0.1")}
	s.join(JoinOptions{Resolvers: []netip.Addr{resolver.Resolver}})
	capture := s.world.packetSocket("world0")

	s.isDenied("203.0.113.1:82")
	for range 2 {
		if reply, err := s.query(resolver, "Secret.test.", dns.TypeA); err != nil || reply.Rcode != dns.RcodeNameError {
			t.Errorf("a denied name gave %v, %v", reply, err)
		}
	}
	s.reports(protocol.Event{Kind: protocol.EventName, Detail: "secret.test", PID: testAsker.PID, Command: testAsker.Command})
	s.isDenied("10.0.0.1:53")
	s.resolves(resolver, "ONE.test.", "203.0.113.1")
	awaitFrame(t, capture, "\x03one\x04test", isHousekeeping)

	s.resolves(resolver, "one.test.", "2001:db8::1")
	s.resolves(resolver, "a.any.test.", "203.0.113.2")
	// New rules must keep what has been resolved.
	s.plug(1)
	check(t, s.Sync(t.Context()))
	for _, address := range []string{"203.0.113.1:82", "[2001:db8::1]:82", "203.0.113.2:82", "203.0.113.2:81"} {
		s.guest.reaches(t, "tcp", address, 100)
	}
	for _, address := range []string{"203.0.113.1:81", "[2001:db8::1]:81", "203.0.113.2:53", "203.0.113.3:80"} {
		s.isDenied(address)
	}
	resolver.TCP = true
	if reply, err := s.query(resolver, "many.any.test.", dns.TypeA); err != nil || len(reply.Answer) != 100 {
		t.Errorf("a long answer came as %v, %v", reply, err)
	}
}

// isHousekeeping reports whether the host's stack sent a frame to find a
// neighbour or to join a multicast group.
func isHousekeeping(frame []byte) bool {
	if bytes.Contains(frame, []byte("secret")) {
		return false
	}
	switch binary.BigEndian.Uint16(frame[12:]) {
	case unix.ETH_P_ARP:
		return true
	case unix.ETH_P_IPV6:
		return isListenerReport(frame) || frame[20] == unix.IPPROTO_ICMPV6 && (frame[54] == 135 || frame[54] == 136)
	}
	return false
}

// isListenerReport reports whether a frame announces multicast groups, as the
// host's stack does when a link comes up.
func isListenerReport(frame []byte) bool {
	return len(frame) > 62 && frame[12] == 0x86 && frame[20] == unix.IPPROTO_HOPOPTS && frame[62] == 143
}

func udp(port uint16, text string) []byte {
	header := binary.BigEndian.AppendUint16([]byte{0x40, 0}, port)
	return append(binary.BigEndian.AppendUint16(header, uint16(8+len(text))), append([]byte{0, 0}, text...)...)
}

// ipFrame returns a frame from the guest's eth0, which edit may change before
// the IPv4 checksum is made.
func ipFrame(from, to string, transport byte, payload []byte, edit func(packet []byte)) []byte {
	addresses := append(netip.MustParseAddr(from).AsSlice(), netip.MustParseAddr(to).AsSlice()...)
	if len(addresses) == 32 {
		return frame(unix.ETH_P_IPV6, slices.Concat([]byte{0x60, 0, 0, 0, 0, byte(len(payload)), transport, 64}, addresses, payload))
	}
	packet := slices.Concat([]byte{0x45, 0, 0, byte(20 + len(payload)), 0, 0, 0, 0, 64, transport, 0, 0}, addresses, payload)
	if edit != nil {
		edit(packet)
	}
	copy(packet[10:], checksum(packet[:packet[0]&0xf*4]))
	return frame(unix.ETH_P_IP, packet)
}

func frame(etherType uint16, payload []byte) []byte {
	return slices.Concat(bytes.Repeat([]byte{2, 0, 0, 0, 0, 2}, 2), nft.Short(etherType), payload)
}

// forbiddenFrames are all that a root with raw sockets might send under a
// policy of 203.0.113.1:80, [2001:db8::1]:80 and 203.0.113.2. Most differ from
// an allowed frame in one respect.
func forbiddenFrames() map[string][]byte {
	const own4, own6, allowed4, allowed6 = "10.0.0.2", "fd00::2", "203.0.113.1", "2001:db8::1"
	secret := udp(80, "secret")
	allowed := ipFrame(own4, allowed4, unix.IPPROTO_UDP, secret, nil)
	ping := append([]byte{8, 0, 0, 0, 0, 0, 0, 0}, "secret"...)
	return map[string][]byte{
		"other host":        ipFrame(own4, "203.0.113.3", unix.IPPROTO_UDP, secret, nil),
		"other IPv6 host":   ipFrame(own6, "2001:db8::3", unix.IPPROTO_UDP, secret, nil),
		"other neighbour":   ipFrame(own4, "10.0.0.77", unix.IPPROTO_UDP, secret, nil),
		"other port":        ipFrame(own4, allowed4, unix.IPPROTO_UDP, udp(81, "secret"), nil),
		"resolver":          ipFrame(own4, "10.0.0.1", unix.IPPROTO_UDP, udp(53, "secret"), nil),
		"port 53 of a host": ipFrame(own4, "203.0.113.2", unix.IPPROTO_UDP, udp(53, "secret"), nil),
		"broadcast":         ipFrame(own4, "255.255.255.255", unix.IPPROTO_UDP, secret, nil),
		"multicast":         ipFrame(own6, "ff02::1", unix.IPPROTO_UDP, secret, nil),
		"false source":      ipFrame("10.0.0.9", allowed4, unix.IPPROTO_UDP, secret, nil),
		"false IPv6 source": ipFrame("fd00::9", allowed6, unix.IPPROTO_UDP, secret, nil),
		"host's own stack":  ipFrame("203.0.113.3", own4, unix.IPPROTO_UDP, secret, nil),
		"other transport":   ipFrame(own4, allowed4, unix.IPPROTO_SCTP, secret, nil),
		"tunnel":            ipFrame(own4, "203.0.113.2", unix.IPPROTO_IPIP, allowed[14:], nil),
		"ping to one port":  ipFrame(own4, allowed4, unix.IPPROTO_ICMP, ping, nil),
		"other ICMP":        ipFrame(own4, "203.0.113.2", unix.IPPROTO_ICMP, append([]byte{5}, ping[1:]...), nil),
		"first fragment":    ipFrame(own4, allowed4, unix.IPPROTO_UDP, secret, func(p []byte) { p[6] = 0x20 }),
		"later fragment":    ipFrame(own4, allowed4, unix.IPPROTO_UDP, secret, func(p []byte) { p[7] = 1 }),
		"IP options":        ipFrame(own4, allowed4, unix.IPPROTO_UDP, append([]byte{1, 1, 1, 1}, secret...), func(p []byte) { p[0] = 0x46 }),
		"IPv6 fragment":     ipFrame(own6, allowed6, unix.IPPROTO_FRAGMENT, append([]byte{unix.IPPROTO_UDP, 0, 0, 1, 0, 0, 0, 1}, secret...), nil),
		"routing header":    ipFrame(own6, allowed6, unix.IPPROTO_ROUTING, append([]byte{unix.IPPROTO_UDP, 0, 0, 0, 0, 0, 0, 0}, secret...), nil),
		"NDP":               ipFrame(own6, "ff02::1:ff00:1", unix.IPPROTO_ICMPV6, append([]byte{135}, ping[1:]...), nil),
		"ARP":               frame(unix.ETH_P_ARP, []byte("\x00\x01\x08\x00\x06\x04\x00\x01secret\x0a\x00\x00\x02\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x01")),
		"VLAN":              frame(unix.ETH_P_8021Q, append([]byte{0, 7}, allowed[12:]...)),
		"VLAN 0":            frame(unix.ETH_P_8021Q, append([]byte{0, 0}, allowed[12:]...)),
		"two VLANs":         frame(unix.ETH_P_8021AD, append([]byte{0, 7, 0x81, 0, 0, 8}, allowed[12:]...)),
		"other EtherType":   frame(0x88b5, allowed[14:]),
		"cut short":         allowed[:24],
	}
}

// rawSandbox returns a joined sandbox with a capture of what leaves it, and a
// function that sends a frame from the guest. Frames keep their order.
func rawSandbox(t *testing.T, entries ...string) (s *sandbox, capture *os.File, send func([]byte)) {
	t.Helper()
	s = newSandbox(t, must(egress.Parse(entries)))
	s.plugInternet()
	s.join(JoinOptions{})
	capture = s.world.packetSocket("world0")
	wire := s.guest.packetSocket("nic")
	return s, capture, func(frame []byte) { must(wire.Write(frame)) }
}

func TestNothingElseLeaves(t *testing.T) {
	if !isolated(t) {
		return
	}
	_, capture, send := rawSandbox(t, "203.0.113.1:80", "[2001:db8::1]:80", "203.0.113.2")
	// This shows that frames made in this way can leave, and finds the gateway.
	for _, addresses := range [][2]string{{"10.0.0.2", "203.0.113.1"}, {"fd00::2", "2001:db8::1"}} {
		send(ipFrame(addresses[0], addresses[1], unix.IPPROTO_UDP, udp(80, "allowed"), nil))
		awaitFrame(t, capture, "allowed", anyFrame)
	}
	for name, forbidden := range forbiddenFrames() {
		send(forbidden)
		send(ipFrame("10.0.0.2", "203.0.113.1", unix.IPPROTO_UDP, udp(80, "the end of "+name), nil))
		awaitFrame(t, capture, "the end of "+name, func(frame []byte) bool {
			return isHousekeeping(frame) && !bytes.HasSuffix(frame, []byte{10, 0, 0, 77})
		})
	}
}

// A guest may leave a checksum for the host's NIC to fill in, and says where it
// goes. It must not get a port rewritten that way after the rules have read it.
func TestAChecksumCannotChangeThePort(t *testing.T) {
	if !isolated(t) {
		return
	}
	s, capture, send := rawSandbox(t, "203.0.113.1:80")
	check(t, stopChecksumOffload("eth0")) // It now does what a NIC would.
	const transportAt, portAt, checksumAt = 14 + 20, 2, 6
	sendUnfinished := func(text string, offset byte) {
		header := []byte{unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, 0, 0, 0, 0, 0, transportAt, 0, offset, 0}
		must(s.tap.Write(append(header, ipFrame("10.0.0.2", "203.0.113.1", unix.IPPROTO_UDP, udp(80, text), nil)...)))
	}
	sendUnfinished("allowed", checksumAt)
	awaitFrame(t, capture, "allowed", anyFrame)

	sendUnfinished("secret", portAt)
	send(ipFrame("10.0.0.2", "203.0.113.1", unix.IPPROTO_UDP, udp(80, "the end"), nil))
	awaitFrame(t, capture, "the end", isHousekeeping)
}

func TestEmptyListLetsNothingLeave(t *testing.T) {
	if !isolated(t) {
		return
	}
	s, capture, send := rawSandbox(t)
	for _, forbidden := range forbiddenFrames() {
		send(forbidden)
	}
	s.isRefused("tcp", "203.0.113.1:80")
	s.isRefused("tcp", "[2001:db8::1]:80")
	must(s.host.packetSocket("eth0").Write(frame(0x88b5, []byte("the end"))))
	awaitFrame(t, capture, "the end", isListenerReport)
}

// A killed monitor's rules go before its VM does.
func TestNothingLeavesWithoutRules(t *testing.T) {
	if !isolated(t) {
		return
	}
	// A namespace inherits this from the host, where engines turn it on.
	check(t, os.WriteFile("/proc/sys/net/ipv4/conf/all/forwarding", []byte("1"), 0))
	check(t, os.WriteFile("/proc/sys/net/ipv6/conf/all/forwarding", []byte("1"), 0))
	s := newSandbox(t, must(egress.Parse(nil)))
	s.plugInternet()
	s.join(JoinOptions{})
	check(t, s.rules.Close())
	capture, tap := s.world.packetSocket("world0"), s.host.packetSocket(TapName)
	wire := s.guest.packetSocket("nic")
	for _, forbidden := range forbiddenFrames() {
		copy(forbidden, must(net.InterfaceByName(TapName)).HardwareAddr)
		must(wire.Write(forbidden))
	}
	must(wire.Write(frame(0x88b5, []byte("the end"))))
	awaitFrame(t, tap, "the end", anyFrame)
	// Anything that waits for the gateway's MAC address is ahead of these.
	for _, gateway := range []string{"10.0.0.1:9", "[fd00::1]:9"} {
		must(must(s.host.dial("udp", gateway)).Write([]byte("the end")))
		awaitFrame(t, capture, "the end", isHousekeeping)
	}
}

func TestLargestPolicyIsInstalled(t *testing.T) {
	if !isolated(t) {
		return
	}
	var entries []string
	for port := range 1024 {
		entries = append(entries, fmt.Sprint("[2001:db8::1]:", 1024+port))
	}
	s, _, _ := rawSandbox(t, entries...)
	s.world.echo(":2047")
	s.guest.reaches(t, "tcp", "[2001:db8::1]:2047", 100)
}
