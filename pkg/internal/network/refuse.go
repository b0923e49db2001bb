package network

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

// deniedPacket is the start of an IP packet that the rules have dropped.
type deniedPacket struct {
	from      netip.Addr
	to        destination
	transport byte
	// whole is all that was logged, and body the part after the IP header.
	whole, body []byte
}

// parseDenied reads bytes that the guest chose.
func parseDenied(whole []byte) (deniedPacket, bool) {
	p := deniedPacket{whole: whole}
	var to netip.Addr
	switch {
	case len(whole) >= 20 && whole[0]>>4 == 4:
		p.from, to, p.transport = netip.AddrFrom4([4]byte(whole[12:])), netip.AddrFrom4([4]byte(whole[16:])), whole[9]
		if laterFragment := binary.BigEndian.Uint16(whole[6:])&0x1fff != 0; !laterFragment {
			p.body = whole[min(int(whole[0]&0xf)*4, len(whole)):]
		}
	case len(whole) >= 40 && whole[0]>>4 == 6:
		p.from, to, p.transport = netip.AddrFrom16([16]byte(whole[8:])), netip.AddrFrom16([16]byte(whole[24:])), whole[6]
		p.body = whole[40:]
	default:
		return p, false
	}
	var port uint16
	if (p.transport == unix.IPPROTO_TCP || p.transport == unix.IPPROTO_UDP) && len(p.body) >= 4 {
		port = binary.BigEndian.Uint16(p.body[2:])
	}
	p.to = destination(netip.AddrPortFrom(to, port))
	return p, true
}

const tcpHeaderSize = 20

// refusal returns the IP packet that makes the sender give up: a reset for
// TCP, or else ICMP's "administratively prohibited".
func (p deniedPacket) refusal() []byte {
	denied := netip.AddrPort(p.to)
	switch isTCP := p.transport == unix.IPPROTO_TCP && len(p.body) >= tcpHeaderSize; {
	case isTCP && p.body[13]&tcpRST == 0:
		sender := netip.AddrPortFrom(p.from, binary.BigEndian.Uint16(p.body))
		if p.body[13]&tcpACK != 0 {
			return tcpPacket(denied, sender, tcpRST, binary.BigEndian.Uint32(p.body[8:]), 0)
		}
		return tcpPacket(denied, sender, tcpRST|tcpACK, 0, binary.BigEndian.Uint32(p.body[4:])+1)
	case p.from.Is4():
		return ipPacket(denied.Addr(), p.from, unix.IPPROTO_ICMP, append([]byte{3, 13, 0, 0, 0, 0, 0, 0}, p.whole...))
	}
	return ipPacket(denied.Addr(), p.from, unix.IPPROTO_ICMPV6, append([]byte{1, 1, 0, 0, 0, 0, 0, 0}, p.whole...))
}

// prod returns a SYN, which the guest's end of an open connection answers with
// an acknowledgement, and otherwise ignores (RFC 5961).
func prod(open protocol.Connection) []byte { return tcpPacket(open.Remote, open.Local, tcpSYN, 0, 0) }

func tcpPacket(from, to netip.AddrPort, flags byte, sequence, acknowledged uint32) []byte {
	header := make([]byte, tcpHeaderSize)
	copy(header, slices.Concat(nft.Short(from.Port()), nft.Short(to.Port())))
	binary.BigEndian.PutUint32(header[4:], sequence)
	binary.BigEndian.PutUint32(header[8:], acknowledged)
	header[12], header[13] = tcpHeaderSize/4<<4, flags
	return ipPacket(from.Addr(), to.Addr(), unix.IPPROTO_TCP, header)
}

// ipPacket also fills in the checksum of body, which is TCP or ICMP.
func ipPacket(from, to netip.Addr, transport byte, body []byte) []byte {
	const hopLimit = 64
	addresses, size, checksumAt := append(from.AsSlice(), to.AsSlice()...), uint16(len(body)), 2
	if transport == unix.IPPROTO_TCP {
		checksumAt = 16
	}
	var pseudoHeader []byte
	if transport != unix.IPPROTO_ICMP {
		pseudoHeader = slices.Concat(addresses, []byte{0, transport}, nft.Short(size))
	}
	copy(body[checksumAt:], checksum(append(pseudoHeader, body...)))
	if !to.Is4() {
		return slices.Concat([]byte{0x60, 0, 0, 0}, nft.Short(size), []byte{transport, hopLimit}, addresses, body)
	}
	header := slices.Concat([]byte{0x45, 0}, nft.Short(20+size), []byte{0, 0, 0, 0, hopLimit, transport, 0, 0}, addresses)
	copy(header[10:], checksum(header))
	return append(header, body...)
}

// checksum is the internet checksum of RFC 1071.
func checksum(data []byte) []byte {
	var sum uint32
	for i, octet := range data {
		sum += uint32(octet) << (8 * (1 - i%2))
	}
	for sum>>16 != 0 {
		sum = sum&0xffff + sum>>16
	}
	return nft.Short(^uint16(sum))
}

// refuser answers denied packets, so that their senders fail at once.
// nftables could do it, but Debian builds its kernels without netdev reject.
type refuser struct {
	*os.File
}

// RefusalSocket returns a socket of the thread's network namespace, which
// receives nothing. It needs CAP_NET_RAW.
func RefusalSocket() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make a packet socket to refuse denied connections: %w", err)
	}
	return os.NewFile(uintptr(fd), "refusals"), nil
}

// send sends an IP packet to the tap, or drops it if the guest is too slow to take it.
func (r refuser) send(packet []byte, tap int, receiver protocol.MAC) {
	version := ipv6
	if packet[0]>>4 == 4 {
		version = ipv4
	}
	to := &unix.SockaddrLinklayer{Ifindex: tap, Protocol: binary.NativeEndian.Uint16(version.etherType), Halen: uint8(len(receiver))}
	copy(to.Addr[:], receiver[:])
	if socket, err := r.SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), packet, unix.MSG_DONTWAIT, to) })
	}
}
