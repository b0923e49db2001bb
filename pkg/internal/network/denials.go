package network

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	logGroup = 0x6373
	// loggedBytes holds the longest IPv4 header and a TCP header.
	loggedBytes = 80
	// deniedPacketsPerSecond bounds the work that a flood makes for the monitor.
	deniedPacketsPerSecond = 1000
	// maxDenials bounds the different names that are reported, and likewise
	// the addresses.
	maxDenials       = 256
	maxCommandLength = 64
)

// denials reports each denied name and address once.
type denials struct {
	report func(protocol.Event)
	// missingEntry is [ruleset.missingEntry], or nil.
	missingEntry func(netip.AddrPort) string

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

// watchDenials starts to report and refuse the packets that the rules drop.
func (n *Network) watchDenials(tap int) error {
	log, err := nft.OpenLog(logGroup, loggedBytes)
	if err != nil {
		return fmt.Errorf("watch for denied packets, which needs the nfnetlink_log module: %s", describe(err))
	}
	n.held, n.watching = append(n.held, log), true
	go log.Each(func(logged []byte) {
		packet, ok := parseDenied(logged)
		if !ok {
			return
		}
		// In this order, a process cannot end before its denial is known.
		n.denials.deny(packet.to)
		for _, l := range *n.links.Load() {
			if l.has(packet.from) {
				n.refuser.send(packet.refusal(), tap, l.MAC)
			}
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
