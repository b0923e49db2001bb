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

// refusal returns the IP packet that makes the sender give up: a reset for a
// new TCP connection, or else ICMP's "administratively prohibited".
func (p deniedPacket) refusal() []byte {
	const tcpHeaderSize, hopLimit = 20, 64
	addresses := append(netip.AddrPort(p.to).Addr().AsSlice(), p.from.AsSlice()...)
	var transport byte
	var body []byte
	checksumAt := 2
	switch {
	case p.transport == unix.IPPROTO_TCP && len(p.body) >= tcpHeaderSize && p.body[13]&(tcpSYN|tcpACK) == tcpSYN:
		transport, body, checksumAt = unix.IPPROTO_TCP, make([]byte, tcpHeaderSize), 16
		copy(body, slices.Concat(p.body[2:4], p.body[0:2]))
		binary.BigEndian.PutUint32(body[8:], binary.BigEndian.Uint32(p.body[4:])+1)
		body[12], body[13] = tcpHeaderSize/4<<4, tcpRST|tcpACK
	case p.from.Is4():
		transport, body = unix.IPPROTO_ICMP, append([]byte{3, 13, 0, 0, 0, 0, 0, 0}, p.whole...)
	default:
		transport, body = unix.IPPROTO_ICMPV6, append([]byte{1, 1, 0, 0, 0, 0, 0, 0}, p.whole...)
	}
	size := uint16(len(body))
	var pseudoHeader []byte
	if transport != unix.IPPROTO_ICMP {
		pseudoHeader = slices.Concat(addresses, []byte{0, transport}, nft.Short(size))
	}
	copy(body[checksumAt:], checksum(append(pseudoHeader, body...)))
	if !p.from.Is4() {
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

// newRefuser needs CAP_NET_RAW. Its socket receives nothing.
func newRefuser() (refuser, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return refuser{}, fmt.Errorf("make a packet socket to refuse denied connections: %w", err)
	}
	return refuser{os.NewFile(uintptr(fd), "refusals")}, nil
}

// refuse sends only to the tap, and drops what the guest is too slow to take.
func (r refuser) refuse(p deniedPacket, tap int, sender protocol.MAC) {
	to := &unix.SockaddrLinklayer{
		Ifindex: tap, Protocol: binary.NativeEndian.Uint16(familyOf(p.from).etherType), Halen: uint8(len(sender)),
	}
	copy(to.Addr[:], sender[:])
	if socket, err := r.SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), p.refusal(), unix.MSG_DONTWAIT, to) })
	}
}
