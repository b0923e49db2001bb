package network

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// askerPatience is how long a report waits for the guest to name a
	// process. It names none for a packet from a raw socket.
	askerPatience = 2 * time.Second
	// maxAskers bounds the attempts that are remembered.
	maxAskers = 1024
)

// ServeAttempts reads a [protocol.StreamAttempts] to its end, and closes it.
func (n *Network) ServeAttempts(stream net.Conn) {
	defer stream.Close()
	for n.rules.policy() != nil {
		attempt, err := protocol.Read[protocol.Attempt](stream)
		to := attempt.Destination
		if err != nil || !to.IsValid() || to.Addr().Zone() != "" {
			return
		}
		n.denials.learn(destination(to), attempt.Asker)
		// With no interface there is no packet for the rules to see.
		if len(*n.links.Load()) == 0 && !n.rules.policy().Lists(to) && !n.isResolver(to) {
			n.denials.deny(destination(to))
		}
	}
}

func (n *Network) isResolver(to netip.AddrPort) bool {
	return to.Port() == protocol.DNSPort && slices.Contains(*n.resolvers.Load(), to.Addr())
}

// Flush reports the denials that still wait for the name of their process. A
// monitor calls it before it concludes a container's report.
func (n *Network) Flush() {
	n.denials.release(func(destination) bool { return true })
}

// deny reports a destination, once it is known who tried it.
func (d *denials) deny(to destination) {
	if !d.isNew(protocol.EventAddress, to.String()) {
		return
	}
	d.mu.Lock()
	d.waiting = append(d.waiting, to)
	_, known := d.askers[to]
	d.mu.Unlock()
	if known {
		d.release(to.equals)
	} else {
		time.AfterFunc(askerPatience, func() { d.release(to.equals) })
	}
}

func (d *denials) learn(to destination, asker protocol.Asker) {
	asker.Command = strings.Clone(asker.Command[:min(len(asker.Command), maxCommandLength)])
	d.mu.Lock()
	if d.askers == nil || len(d.askers) == maxAskers {
		d.askers = map[destination]protocol.Asker{}
	}
	d.askers[to] = asker
	d.mu.Unlock()
	d.release(to.equals)
}

// release reports the waiting destinations that are due. It holds the lock
// meanwhile, so that Flush returns only when all have been reported.
func (d *denials) release(due func(destination) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, to := range d.waiting {
		if !due(to) {
			continue
		}
		// A verdict tells of the first event, and so names the entry to add.
		if d.missingEntry != nil {
			if entry := d.missingEntry(netip.AddrPort(to)); entry != "" {
				d.report(newEvent(protocol.EventName, entry, d.askers[to]))
			}
		}
		d.report(newEvent(protocol.EventAddress, to.String(), d.askers[to]))
	}
	d.waiting = slices.DeleteFunc(d.waiting, due)
}

func (d destination) equals(other destination) bool { return d == other }
