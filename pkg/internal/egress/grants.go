package egress

import (
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
)

const (
	// MaxResolved bounds the pairs of a name and an address, and likewise
	// those of an address and a port.
	MaxResolved = 1 << 16
	// maxAlternatives bounds the addresses that one connection may try.
	maxAlternatives = 4
)

var errTooMany = fmt.Errorf("allowed names have resolved to more than the limit of %d addresses and ports", MaxResolved)

// Grants is a policy, and what its names have resolved to. Addresses stay, as
// connections outlive a record's lifetime.
type Grants struct {
	policy   *Policy
	names    map[Name][]netip.Addr
	bindings int
	opened   map[netip.AddrPort]bool
	// bare has the last name with no port that resolved to each address.
	bare map[netip.Addr]Name
}

// NewGrants returns the grants of a policy none of whose names has been resolved.
func NewGrants(policy *Policy) *Grants {
	return &Grants{policy: policy, names: map[Name][]netip.Addr{}, opened: map[netip.AddrPort]bool{}, bare: map[netip.Addr]Name{}}
}

// Policy returns the list in force.
func (g *Grants) Policy() *Policy { return g.policy }

// Learn notes that name has resolved to address. It returns what is open there
// by that name, which is nothing if the policy does not allow it.
func (g *Grants) Learn(name Name, address netip.Addr) (opened []netip.AddrPort, err error) {
	ports := g.policy.Ports(name)
	if len(ports) == 0 || !g.policy.AcceptsAnswer(address) {
		return nil, nil
	}
	if !slices.Contains(g.names[name], address) {
		if g.bindings == MaxResolved || len(g.opened)+len(ports) > MaxResolved {
			return nil, errTooMany
		}
		g.names[name] = append(g.names[name], address)
		g.bindings++
	}
	if g.policy.isBare(name) {
		g.bare[address] = name
	}
	for _, port := range ports {
		to := netip.AddrPortFrom(address, uint16(port))
		g.opened[to] = true
		opened = append(opened, to)
	}
	return opened, nil
}

// Opened yields all that [Grants.Learn] has returned.
func (g *Grants) Opened() iter.Seq[netip.AddrPort] { return maps.Keys(g.opened) }

// MissingEntry returns the entry that would allow a destination, if that is
// closed because its name is listed with no port. Otherwise it returns "".
func (g *Grants) MissingEntry(to netip.AddrPort) string {
	name, port := g.bare[to.Addr()], Port(to.Port())
	if name == "" || port == AnyPort || slices.Contains(g.policy.Ports(name), port) {
		return ""
	}
	return entry{name: name, port: port}.String()
}

// Under returns what is left of the grants under a narrower policy.
func (g *Grants) Under(policy *Policy) (*Grants, error) {
	left := NewGrants(policy)
	for name, addresses := range g.names {
		for _, address := range addresses {
			if _, err := left.Learn(name, address); err != nil {
				return nil, err
			}
		}
	}
	return left, nil
}

// Reach returns where a connection to a destination may lead if it states
// name, or with "" if it states none. It returns nothing for one that is
// denied. The destination's own address is first, and others of the name follow.
func (g *Grants) Reach(to netip.AddrPort, name Name) []netip.Addr {
	address, port := to.Addr(), Port(to.Port())
	switch {
	case !isRemote(address):
		return nil
	case name == "":
		if g.policy.Lists(to) || g.opened[to] && !port.IsChecked() {
			return []netip.Addr{address}
		}
		return nil
	case !slices.Contains(g.names[name], address), !slices.Contains(g.policy.Ports(name), port):
		return nil
	}
	// A version of IP that the host lacks is the likeliest reason to need another.
	reached := []netip.Addr{address}
	for _, sameVersion := range []bool{false, true} {
		for _, other := range g.names[name] {
			if len(reached) < maxAlternatives && other != address && isRemote(other) && (other.Is4() == address.Is4()) == sameVersion {
				reached = append(reached, other)
			}
		}
	}
	return reached
}

// isRemote is false where an address would mean one machine to the guest, and
// another to whoever dials it for the guest.
func isRemote(address netip.Addr) bool {
	return address.IsValid() && !address.IsLoopback() && !address.IsUnspecified() && !address.Is4In6() && address.Zone() == ""
}
