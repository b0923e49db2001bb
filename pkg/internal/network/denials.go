package network

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	logGroup = 0x6373
	// loggedBytes reaches the ports behind the longest IPv4 header.
	loggedBytes = 64
	// deniedPacketsPerSecond bounds the work that a flood makes for the monitor.
	deniedPacketsPerSecond = 200
	// maxDenials bounds the different names that are reported, and likewise
	// the addresses.
	maxDenials       = 256
	maxCommandLength = 64
)

// denials reports each denied name and address once.
type denials struct {
	report func(protocol.Event)
	log    *nft.PacketLog

	mu   sync.Mutex
	seen map[protocol.EventKind]map[string]bool
	// askers is who the guest says has tried each destination.
	askers map[destination]protocol.Asker
	// waiting are the denied destinations of which it has not said so yet.
	waiting []destination
}

func newEvent(kind protocol.EventKind, detail string, asker protocol.Asker) protocol.Event {
	return protocol.Event{Kind: kind, Detail: detail, PID: asker.PID, Command: asker.Command[:min(len(asker.Command), maxCommandLength)]}
}

// isNew reports whether a denial is to be reported, and never does so twice.
func (d *denials) isNew(kind protocol.EventKind, detail string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.seen == nil {
		d.seen = map[protocol.EventKind]map[string]bool{protocol.EventName: {}, protocol.EventAddress: {}}
	}
	if d.report == nil || d.seen[kind][detail] || len(d.seen[kind]) == maxDenials {
		return false
	}
	d.seen[kind][detail] = true
	return true
}

// watch starts to report the packets that the rules deny.
func (d *denials) watch() (err error) {
	if d.log, err = nft.OpenLog(logGroup, loggedBytes); err != nil {
		return fmt.Errorf("watch for denied packets, which needs the nfnetlink_log module: %s", describe(err))
	}
	go d.log.Each(func(packet []byte) {
		if to, ok := destinationOf(packet); ok {
			d.deny(to)
		}
	})
	return nil
}

// destination is where a packet was going. The port is 0 if it showed none.
type destination netip.AddrPort

// String returns the egress entry that would allow the destination.
func (d destination) String() string {
	switch to := netip.AddrPort(d); {
	case to.Port() != 0:
		return to.String()
	case to.Addr().Is6():
		return "[" + to.Addr().String() + "]"
	default:
		return to.Addr().String()
	}
}

// destinationOf reads the start of an IP packet, which the guest chose.
func destinationOf(packet []byte) (destination, bool) {
	var address netip.Addr
	var transport byte
	var rest []byte
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		address, transport = netip.AddrFrom4([4]byte(packet[16:])), packet[9]
		if laterFragment := binary.BigEndian.Uint16(packet[6:])&0x1fff != 0; !laterFragment {
			rest = packet[min(int(packet[0]&0xf)*4, len(packet)):]
		}
	case len(packet) >= 40 && packet[0]>>4 == 6:
		address, transport, rest = netip.AddrFrom16([16]byte(packet[24:])), packet[6], packet[40:]
	default:
		return destination{}, false
	}
	var port uint16
	if (transport == unix.IPPROTO_TCP || transport == unix.IPPROTO_UDP) && len(rest) >= 4 {
		port = binary.BigEndian.Uint16(rest[2:])
	}
	return destination(netip.AddrPortFrom(address, port)), true
}
