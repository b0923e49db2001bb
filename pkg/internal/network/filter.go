package network

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

// Under a policy no frame of the guest's leaves. An allowed IP packet is put
// in a new frame, for a neighbour that the host's stack has found:
//
//	from-guest -> the finisher -> finished -> check4, check6 -> route
//	                                  \_____________\_____________\____> deny
const (
	finishedChain = "finished"
	checkChain    = "check"
	routeChain    = "route"
	denyChain     = "deny"

	// resolvedSet holds the addresses of allowed names, each with a port or
	// egress.AnyPort. They stay, as connections outlive a record's lifetime.
	resolvedSet = "resolved"
	maxResolved = 1 << 16
)

func declareFilter(batch *nft.Batch) {
	batch.AddHook(wireTable, finishedChain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: finisherOut, Drop: true})
	batch.AddChain(wireTable, routeChain)
	batch.AddChain(wireTable, denyChain)
	for _, f := range families {
		batch.AddChain(wireTable, checkChain+f.suffix)
		batch.AddSet(wireTable, resolvedSet+f.suffix, nft.Key{f.destination, destinationPort}, maxResolved)
	}
}

// peer says where a packet names the far end of its flow.
type peer struct {
	address, port nft.Field
	// echo is the type of a ping that travels this way.
	echo byte
}

// allowedHosts returns a match for each way in which far can be an allowed
// host. Those of anyPort have yet to be limited to the ports that it stands for.
func allowedHosts(policy *egress.Policy, f family, far peer) (onePort, anyPort []nft.Expr) {
	set := resolvedSet + f.suffix
	onePort = []nft.Expr{nft.Key{far.address, far.port}.In(set)}
	anyPort = []nft.Expr{nft.Key{far.address, nft.Constant(nft.Short(uint16(egress.AnyPort))...)}.In(set)}
	for _, r := range policy.Ranges() {
		switch {
		case familyOf(r.Prefix.Addr()).suffix != f.suffix:
		case r.Port == egress.AnyPort:
			anyPort = append(anyPort, far.address.Within(r.Prefix))
		default:
			onePort = append(onePort, nft.All(far.address.Within(r.Prefix), far.port.Is(nft.Short(uint16(r.Port))...)))
		}
	}
	return onePort, anyPort
}

// allowedFlows returns a match for each kind of packet that the policy allows.
func allowedFlows(policy *egress.Policy, f family, far peer) []nft.Expr {
	onePort, anyPort := allowedHosts(policy, f, far)
	var flows []nft.Expr
	for _, transport := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		carries := nft.All(f.is(), f.nextHeader.Is(transport))
		for _, host := range onePort {
			flows = append(flows, nft.All(carries, host))
		}
		for _, host := range anyPort {
			flows = append(flows, nft.All(carries, host, far.port.IsNot(nft.Short(uint16(egress.DNSPort))...)))
		}
	}
	for _, host := range anyPort {
		flows = append(flows, nft.All(f.isICMP(far.echo), host))
	}
	return flows
}

func filterOutbound(batch *nft.Batch, policy *egress.Policy, found layout) {
	for _, l := range found.links {
		for _, own := range l.Addresses {
			f := familyOf(own.Addr())
			batch.AddRule(wireTable, finishedChain, f.is(), frameType.Is(f.etherType...), f.plain,
				f.source.Is(own.Addr().AsSlice()...), nft.Goto(checkChain+f.suffix))
		}
	}
	batch.AddRule(wireTable, finishedChain, nft.Goto(denyChain))

	for _, f := range families {
		for _, flow := range allowedFlows(policy, f, peer{f.destination, destinationPort, f.echoRequest}) {
			batch.AddRule(wireTable, checkChain+f.suffix, flow, nft.Goto(routeChain))
		}
		batch.AddRule(wireTable, checkChain+f.suffix, nft.Goto(denyChain))
	}

	for _, route := range byPreference(found.routes) {
		f := familyOf(route.Destination.Addr())
		batch.AddRule(wireTable, routeChain, f.is(), f.destination.Within(route.Destination), routeAction(f, route, found))
	}
	batch.AddRule(wireTable, routeChain, nft.Goto(denyChain))

	for _, f := range families {
		// The guest's kernel sends these by itself; they are nobody's attempt.
		batch.AddRule(wireTable, denyChain, f.is(), f.destination.Within(f.multicast), nft.Drop())
		batch.AddRule(wireTable, denyChain, f.is(), nft.Limit(deniedPacketsPerSecond), nft.Log(logGroup))
	}
	batch.AddRule(wireTable, denyChain, nft.Drop())
}

// byPreference sorts routes so that the first to match is the kernel's choice.
func byPreference(routes []protocol.Route) []protocol.Route {
	return slices.SortedStableFunc(slices.Values(routes), func(a, b protocol.Route) int {
		return cmp.Or(cmp.Compare(b.Destination.Bits(), a.Destination.Bits()), cmp.Compare(a.Metric, b.Metric))
	})
}

func routeAction(f family, route protocol.Route, found layout) nft.Expr {
	over, ok := found.linkWhere(func(l link) bool { return l.Name == route.Interface })
	switch {
	case ok && !route.Gateway.IsValid():
		return nft.Route(over.index, f.destination)
	case ok && route.Gateway.Is4() == route.Destination.Addr().Is4():
		return nft.Route(over.index, nft.Constant(route.Gateway.AsSlice()...))
	}
	return nft.Goto(denyChain)
}

// filterInbound passes to the guest what it would be allowed to answer. The
// rest goes to the namespace's own stack, which does ARP and NDP, and refuses
// connections.
func filterInbound(batch *nft.Batch, policy *egress.Policy, chain string, tap int) {
	batch.AddRule(wireTable, chain, isGroupMAC(true), nft.Accept())
	for _, f := range families {
		for _, flow := range append(allowedFlows(policy, f, peer{f.source, sourcePort, f.echoReply}), nft.All(f.is(), f.fragment)) {
			batch.AddRule(wireTable, chain, flow, nft.Forward(tap))
		}
	}
}

// open lets the guest reach ports at the addresses of an allowed name.
func (r *ruleset) open(addresses []netip.Addr, ports []egress.Port) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.installs == 0 || len(addresses) == 0 {
		return nil // With no interface there is nothing to open.
	}
	batch := &nft.Batch{}
	for _, address := range addresses {
		for _, port := range ports {
			batch.AddElement(wireTable, resolvedSet+familyOf(address).suffix, address.AsSlice(), nft.Short(uint16(port)))
		}
	}
	err := r.commit(batch)
	if errors.Is(err, unix.ENFILE) {
		return fmt.Errorf("allowed names have resolved to more than the limit of %d addresses and ports", maxResolved)
	}
	return err
}
