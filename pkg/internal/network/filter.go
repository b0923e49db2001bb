package network

import (
	"cmp"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/protocol"
)

// Under a policy no frame of the guest's leaves. An allowed IP packet is put
// in a new frame, for a neighbour that the host's stack has found:
//
//	from-guest -> checksum veth -> checksummed -> check4, check6 -> route
//	                                     \______________\_____________\____> deny
//
// A packet for the proxy goes from check4, check6 or route to the proxy network.
const (
	checksummedChain = "checksummed"
	checkChain       = "check"
	routeChain       = "route"
	denyChain        = "deny"

	fromProxyChain = "from-proxy"

	// resolvedSet holds the addresses of allowed names, each with a port.
	resolvedSet = "resolved"
)

func declareFilter(batch *nft.Batch, proxyNet int) {
	if proxyNet != 0 {
		batch.AddHook(wireTable, fromProxyChain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: toProxyNet, Drop: true})
	}
	batch.AddHook(wireTable, checksummedChain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: checksumOut, Drop: true})
	batch.AddChain(wireTable, routeChain)
	batch.AddChain(wireTable, denyChain)
	for _, f := range families {
		batch.AddChain(wireTable, checkChain+f.suffix)
		batch.AddSet(wireTable, resolvedSet+f.suffix, nft.Key{f.destination, destinationPort}, egress.MaxResolved)
		declareClientFlows(batch, f)
	}
}

// filter adds all of a policy's rules but those of the links. It needs r.mu.
func (r *ruleset) filter(batch *nft.Batch, grants *egress.Grants, tap int, found layout) {
	if r.hasFilter {
		for _, f := range families {
			batch.EmptySet(wireTable, resolvedSet+f.suffix)
		}
	} else {
		declareFilter(batch, r.proxyNet)
	}
	for to := range grants.Opened() {
		addResolved(batch, to)
	}
	batch.AddRule(wireTable, fromGuestChain, nft.Forward(r.checksumVeth))
	filterOutbound(batch, grants.Policy(), found, r.proxyNet)
	if r.proxyNet != 0 {
		answerFromProxy(batch, tap, found)
	}
}

// peer says where a packet names the far end of its flow.
type peer struct {
	address, port nft.Field
	// echo is the type of a ping that travels this way.
	echo byte
}

func (p peer) portIs(port egress.Port) nft.Expr { return p.port.Is(nft.Short(uint16(port))...) }

func (p peer) portIsNot(ports ...egress.Port) (all nft.Expr) {
	for _, port := range ports {
		all = nft.All(all, p.port.IsNot(nft.Short(uint16(port))...))
	}
	return all
}

// resolved matches an address that a name has opened for the packet's port.
func (p peer) resolved(f family) nft.Expr {
	return nft.Key{p.address, p.port}.In(resolvedSet + f.suffix)
}

// allowedFlows returns a match for each kind of packet that the policy allows
// with no further check.
func allowedFlows(policy *egress.Policy, f family, far peer) (flows []nft.Expr) {
	hosts := []nft.Expr{nft.All(far.resolved(f), far.portIsNot(egress.CheckedPorts...))}
	for _, r := range policy.Ranges() {
		switch {
		case familyOf(r.Prefix.Addr()).suffix != f.suffix:
		case r.Port == egress.AnyPort:
			hosts = append(hosts, nft.All(far.address.Within(r.Prefix), far.portIsNot(egress.DNSPort)))
			flows = append(flows, nft.All(f.isICMP(far.echo), far.address.Within(r.Prefix)))
		default:
			hosts = append(hosts, nft.All(far.address.Within(r.Prefix), far.portIs(r.Port)))
		}
	}
	for _, transport := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		for _, host := range hosts {
			flows = append(flows, nft.All(f.is(), f.nextHeader.Is(transport), host))
		}
	}
	return flows
}

// checkedFlows returns a match for each kind of packet whose connection must state a name.
func checkedFlows(f family, far peer) (flows []nft.Expr) {
	for _, port := range egress.CheckedPorts {
		flows = append(flows, nft.All(f.is(), far.portIs(port), far.resolved(f)))
	}
	return flows
}

// toProxy holds only for TCP, which is all that the proxy carries.
func toProxy(f family, proxyNet int) nft.Expr {
	return nft.All(f.nextHeader.Is(unix.IPPROTO_TCP), destinationMAC.Set(proxyMAC[:]...), nft.Forward(proxyNet))
}

func answerFromProxy(batch *nft.Batch, tap int, found layout) {
	for _, l := range found.links {
		for _, own := range l.Addresses {
			f := familyOf(own.Addr())
			batch.AddRule(wireTable, fromProxyChain, f.is(), f.destination.Is(own.Addr().AsSlice()...), destinationMAC.Set(l.MAC[:]...), nft.Forward(tap))
		}
	}
}

func filterOutbound(batch *nft.Batch, policy *egress.Policy, found layout, proxyNet int) {
	for _, l := range found.links {
		for _, own := range l.Addresses {
			f := familyOf(own.Addr())
			batch.AddRule(wireTable, checksummedChain, f.is(), frameType.Is(f.etherType...), f.plain,
				f.source.Is(own.Addr().AsSlice()...), nft.Goto(checkChain+f.suffix))
		}
	}
	batch.AddRule(wireTable, checksummedChain, nft.Goto(denyChain))

	for _, f := range families {
		allowReplies(batch, f)
		far := peer{f.destination, destinationPort, f.echoRequest}
		for _, flow := range allowedFlows(policy, f, far) {
			batch.AddRule(wireTable, checkChain+f.suffix, flow, nft.Goto(routeChain))
		}
		if proxyNet != 0 {
			for _, flow := range checkedFlows(f, far) {
				batch.AddRule(wireTable, checkChain+f.suffix, flow, toProxy(f, proxyNet))
			}
		}
		batch.AddRule(wireTable, checkChain+f.suffix, nft.Goto(denyChain))
	}

	for _, route := range byPreference(found.routes) {
		f := familyOf(route.Destination.Addr())
		batch.AddRule(wireTable, routeChain, f.is(), f.destination.Within(route.Destination), routeAction(f, route, found, proxyNet))
	}
	batch.AddRule(wireTable, routeChain, nft.Goto(denyChain))

	for _, f := range families {
		// The guest's kernel sends these by itself; they are nobody's attempt.
		batch.AddRule(wireTable, denyChain, f.is(), f.destination.Within(f.multicast), nft.Drop())
		for _, kind := range f.icmpErrors {
			batch.AddRule(wireTable, denyChain, f.isICMP(kind), nft.Drop())
		}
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

func routeAction(f family, route protocol.Route, found layout, proxyNet int) nft.Expr {
	over, ok := found.linkWhere(func(l link) bool { return l.Name == route.Interface })
	switch {
	case ok && over.index == proxyNet:
		return toProxy(f, proxyNet)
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
func (r *ruleset) filterInbound(batch *nft.Batch, policy *egress.Policy, chain string, tap int, found layout) {
	batch.AddRule(wireTable, chain, isGroupMAC(true), nft.Accept())
	clients := r.clients.ranges(found)
	acceptConnections(batch, chain, clients, tap)
	for _, f := range families {
		for _, flow := range append(allowedFlows(policy, f, peer{f.source, sourcePort, f.echoReply}), nft.All(f.is(), f.fragment)) {
			batch.AddRule(wireTable, chain, flow, nft.Forward(tap))
		}
	}
	if !r.clients.onlyTCP {
		acceptDatagrams(batch, chain, clients, tap)
	}
}

// policy returns the one in force, or nil where nothing is filtered.
func (r *ruleset) policy() *egress.Policy {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.grants == nil {
		return nil
	}
	return r.grants.Policy()
}

// reach is [egress.Grants.Reach], under a policy.
func (r *ruleset) reach(to netip.AddrPort, name egress.Name) []netip.Addr {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.grants.Reach(to, name)
}

// missingEntry is [egress.Grants.MissingEntry], under a policy.
func (r *ruleset) missingEntry(to netip.AddrPort) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.grants.MissingEntry(to)
}

// open lets the guest reach the addresses of a name, as far as the policy that
// is in force by now allows.
func (r *ruleset) open(name egress.Name, addresses []netip.Addr) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	batch := &nft.Batch{}
	for _, address := range addresses {
		opened, err := r.grants.Learn(name, address)
		if err != nil {
			return err
		}
		for _, to := range opened {
			addResolved(batch, to)
		}
	}
	if !r.hasFilter || len(addresses) == 0 {
		return nil // With no interface there is nothing to open.
	}
	return r.commit(batch)
}

func addResolved(batch *nft.Batch, to netip.AddrPort) {
	batch.AddElement(wireTable, resolvedSet+familyOf(to.Addr()).suffix, to.Addr().AsSlice(), nft.Short(to.Port()))
}

// narrow puts policy in force, with the addresses whose names it still allows.
func (r *ruleset) narrow(policy *egress.Policy, tap int, found layout) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	grants := egress.NewGrants(policy)
	if r.grants != nil {
		if grants, err = r.grants.Under(policy); err != nil {
			return err
		}
	}
	if r.installs == 0 {
		r.grants = grants
		return nil
	}
	r.clients.onlyTCP = r.clients.onlyTCP || r.grants == nil || r.grants.Policy().AllowsUDP()
	return r.replace(grants, tap, found)
}
