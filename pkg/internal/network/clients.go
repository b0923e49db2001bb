package network

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/nft"
)

// The kernel's connection tracking does not see frames that the netdev family
// forwards. So two sets hold the flows that clients have begun, and the guest
// may answer in those. None of its own packets keeps a flow there.
const (
	// openSet holds TCP connections from the client's SYN, until the guest
	// has closed its side or either has reset them.
	openSet      = "open"
	openLifetime = 5 * 24 * time.Hour
	// briefSet holds them from then on, for their last packets, and flows of UDP.
	briefSet      = "brief"
	briefLifetime = 2 * time.Minute

	maxClientFlows = 1 << 16
)

// clients are those who may connect to a guest under a policy.
type clients struct {
	egress.Clients
	// hostAddresses are [JoinOptions.HostAddresses].
	hostAddresses []netip.Addr
	// onlyTCP is set once a policy that allowed UDP has been narrowed. A server's
	// late answer would pass for a client's datagram, and keep its flow going.
	onlyTCP bool
}

// HostAddresses returns the addresses from which the caller's network namespace
// connects to the one at path. With Calico, say, they are not that one's gateways.
func HostAddresses(path string) (sources []netip.Addr, err error) {
	var own []netlink.Addr
	err = Enter(path, func() error {
		if own, err = netlink.AddrList(nil, netlink.FAMILY_ALL); errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil // An address that is being added is not one that the engine has published.
		}
		return err
	})
	for _, address := range own {
		if !address.IP.IsGlobalUnicast() {
			continue
		}
		routes, _ := netlink.RouteGet(address.IP) // With no route the host cannot connect.
		for _, route := range routes {
			if route.Src != nil {
				sources = append(sources, toAddr(route.Src))
			}
		}
	}
	return sources, err
}

// ranges returns the clients' addresses.
func (c clients) ranges(found layout) []netip.Prefix {
	if !c.Host {
		return c.Ranges
	}
	// The gateways cover a network that the engine connects later.
	hosts := slices.Clone(c.hostAddresses)
	for _, route := range found.routes {
		if over, ok := found.linkWhere(func(l link) bool { return l.Name == route.Interface }); ok && over.toHost && route.Gateway.IsValid() {
			hosts = append(hosts, route.Gateway)
		}
	}
	slices.SortFunc(hosts, netip.Addr.Compare)
	ranges := slices.Clone(c.Ranges)
	for _, host := range slices.Compact(hosts) {
		ranges = append(ranges, netip.PrefixFrom(host, host.BitLen()))
	}
	return ranges
}

func declareClientFlows(batch *nft.Batch, f family) {
	batch.AddSet(wireTable, openSet+f.suffix, sentFlow(f), maxClientFlows)
	batch.AddSet(wireTable, briefSet+f.suffix, sentFlow(f), maxClientFlows)
}

// closing holds for a flow in the open set, and moves it to the brief one.
func closing(f family, flow nft.Key) nft.Expr {
	return nft.All(flow.In(openSet+f.suffix), flow.Remember(briefSet+f.suffix, briefLifetime), flow.Forget(openSet+f.suffix))
}

// acceptConnections passes the clients' TCP to the guest. Only a SYN begins a flow, so
// a connection that the guest has opened never becomes one.
func acceptConnections(batch *nft.Batch, chain string, ranges []netip.Prefix, tap int) {
	rule := func(f family, exprs ...nft.Expr) {
		batch.AddRule(wireTable, chain, f.is(), f.nextHeader.Is(unix.IPPROTO_TCP), nft.All(exprs...), nft.Forward(tap))
	}
	for _, from := range ranges {
		f := familyOf(from.Addr())
		rule(f, f.source.Within(from), tcpFlags.Masked(tcpSYN|tcpACK).Is(tcpSYN), receivedFlow(f).Remember(openSet+f.suffix, openLifetime))
	}
	for _, f := range families {
		flow, open, brief := receivedFlow(f), openSet+f.suffix, briefSet+f.suffix
		// A guest can draw resets for ever, so they renew nothing.
		reset := tcpFlags.Masked(tcpRST).Is(tcpRST)
		rule(f, reset, closing(f, flow))
		rule(f, reset, flow.In(brief))
		rule(f, flow.In(open), flow.Remember(open, openLifetime))
		rule(f, flow.In(brief), flow.Remember(brief, briefLifetime))
	}
}

// acceptDatagrams passes the clients' UDP to the guest. The rules before it must
// have taken the answers to what the guest has sent.
func acceptDatagrams(batch *nft.Batch, chain string, ranges []netip.Prefix, tap int) {
	for _, from := range ranges {
		f := familyOf(from.Addr())
		// The gateway may be the monitor's resolver, whose late answer must not let the guest ask it.
		batch.AddRule(wireTable, chain, f.is(), f.nextHeader.Is(unix.IPPROTO_UDP), f.source.Within(from),
			sourcePort.IsNot(nft.Short(uint16(egress.DNSPort))...), receivedFlow(f).Remember(briefSet+f.suffix, briefLifetime), nft.Forward(tap))
	}
}

// allowReplies lets the guest answer in the clients' flows.
func allowReplies(batch *nft.Batch, f family) {
	rule := func(exprs ...nft.Expr) {
		batch.AddRule(wireTable, checkChain+f.suffix, nft.All(exprs...), nft.Goto(routeChain))
	}
	flow := sentFlow(f)
	// A flow outlasts its client's socket, and a server may have that port by now.
	reply := nft.All(f.nextHeader.Is(unix.IPPROTO_TCP), tcpFlags.Masked(tcpSYN|tcpACK).IsNot(tcpSYN))
	rule(reply, tcpFlags.Masked(tcpFIN|tcpRST).IsNot(0), closing(f, flow))
	rule(reply, flow.In(openSet+f.suffix))
	rule(reply, flow.In(briefSet+f.suffix))
	rule(f.nextHeader.Is(unix.IPPROTO_UDP), flow.In(briefSet+f.suffix))
}
