package network

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
)

// Fields that IPv4 and IPv6 packets have in common.
var (
	destinationMAC  = nft.Link(0, 6)
	sourceMAC       = nft.Link(6, 6)
	sourcePort      = nft.Transport(0, 2)
	destinationPort = nft.Transport(2, 2)
	tcpFlags        = nft.Transport(13, 1)
	icmpType        = nft.Transport(0, 1)
	// frameType differs from nft.EtherType in a frame with a VLAN tag, which
	// the kernel looks through.
	frameType = nft.Link(12, 2)
)

const (
	tcpFIN = 0x01
	tcpSYN = 0x02
	tcpRST = 0x04
	tcpACK = 0x10
)

// family is what the rules must know of a version of IP.
type family struct {
	// suffix ends the names of the family's sets and chains.
	suffix              string
	etherType           []byte
	loopback            netip.Addr
	multicast           netip.Prefix
	source, destination nft.Field
	// nextHeader is the protocol that the fixed header names. For IPv6 it may
	// be an extension header, which nft.Protocol would look through.
	nextHeader nft.Field
	// plain holds for a header with no options, which could name another
	// destination, and no fragmenting, which could hide the port.
	plain nft.Expr
	// fragment holds for a fragment that may show no port.
	fragment nft.Expr

	icmp, echoRequest, echoReply byte
	// icmpErrors are the types that tell of a packet that did not arrive.
	icmpErrors []byte
}

var (
	ipv4 = family{
		suffix:      "4",
		etherType:   nft.Short(unix.ETH_P_IP),
		loopback:    netip.AddrFrom4([4]byte{127, 0, 0, 1}),
		multicast:   netip.MustParsePrefix("224.0.0.0/4"),
		source:      nft.Network(12, 4),
		destination: nft.Network(16, 4),
		nextHeader:  nft.Network(9, 1),
		plain:       nft.All(nft.Network(0, 1).Is(0x45), nft.Network(6, 2).Masked(0x3f, 0xff).Is(0, 0)),
		fragment:    nft.Network(6, 2).Masked(0x1f, 0xff).IsNot(0, 0),
		icmp:        unix.IPPROTO_ICMP,
		echoRequest: 8,
		echoReply:   0,
		icmpErrors:  []byte{3, 11},
	}
	ipv6 = family{
		suffix:      "6",
		etherType:   nft.Short(unix.ETH_P_IPV6),
		loopback:    netip.IPv6Loopback(),
		multicast:   netip.MustParsePrefix("ff00::/8"),
		source:      nft.Network(8, 16),
		destination: nft.Network(24, 16),
		nextHeader:  nft.Network(6, 1),
		plain:       nft.Network(0, 1).Masked(0xf0).Is(0x60),
		fragment:    nft.Network(6, 1).Is(unix.IPPROTO_FRAGMENT),
		icmp:        unix.IPPROTO_ICMPV6,
		echoRequest: 128,
		echoReply:   129,
		icmpErrors:  []byte{1, 2, 3},
	}
	families = []family{ipv4, ipv6}
)

func familyOf(address netip.Addr) family {
	if address.Is4() {
		return ipv4
	}
	return ipv6
}

// is holds for the family's packets.
func (f family) is() nft.Expr {
	return nft.EtherType.Is(f.etherType...)
}

// isICMP holds for the family's ICMP messages of one type.
func (f family) isICMP(kind byte) nft.Expr {
	return nft.All(f.is(), f.nextHeader.Is(f.icmp), icmpType.Is(kind))
}
