// Package egress decides which names and addresses a sandbox may reach. It
// only decides; package network enforces.
package egress

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// maxEntries bounds a policy, each of whose ranges becomes a few rules.
const maxEntries = 1024

// Policy is an allow-list. With no entries it denies everything.
type Policy struct {
	// entries are as they were listed, and parts is what they stand for.
	entries, parts []entry
}

func (p *Policy) add(e entry) {
	p.entries, p.parts = append(p.entries, e), append(p.parts, e.parts()...)
}

// allows reports whether the policy allows all that wanted does.
func (p *Policy) allows(wanted entry) bool {
	for _, part := range wanted.parts() {
		if !slices.ContainsFunc(p.parts, func(e entry) bool { return e.covers(part) }) {
			return false
		}
	}
	return true
}

// Parse reads entries of the form HOST[:PORT], where HOST is a name, a *.
// wildcard, an address or a range, with IPv6 in brackets.
func Parse(entries []string) (*Policy, error) {
	if len(entries) > maxEntries {
		return nil, fmt.Errorf("egress list of %d entries is over the limit of %d; use ranges or wildcards", len(entries), maxEntries)
	}
	policy := &Policy{}
	for _, text := range entries {
		parsed, err := parseEntry(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("invalid egress entry %.300q: %w", text, err)
		}
		if !slices.Contains(policy.entries, parsed) {
			policy.add(parsed)
		}
	}
	return policy, nil
}

// Narrow returns the policy of entries, provided that p allows all of it. A nil
// p stands for no list, and allows all.
func (p *Policy) Narrow(entries []string) (*Policy, error) {
	narrowed, err := Parse(entries)
	if err != nil || p == nil {
		return narrowed, err
	}
	for _, wanted := range narrowed.entries {
		if p.allows(wanted) {
			continue
		}
		allowed := cmp.Or(strings.Join(p.Strings(), ", "), "nothing")
		if p.isBare(wanted.name) {
			allowed += "; a name with no port opens only 80 and 443"
		}
		return nil, fmt.Errorf("egress entry %q would widen the list in force, which allows %s", wanted, allowed)
	}
	return narrowed, nil
}

// Intersect returns the entries of each policy, or else their parts, that the
// other allows whole.
func (p *Policy) Intersect(other *Policy) *Policy {
	both := &Policy{}
	for _, pair := range [][2]*Policy{{p, other}, {other, p}} {
		for _, wanted := range pair[0].entries {
			for _, e := range append([]entry{wanted}, wanted.parts()...) {
				if pair[1].allows(e) && !both.allows(e) {
					both.add(e)
				}
			}
		}
	}
	return both
}

// Strings returns the entries in the form that [Parse] reads.
func (p *Policy) Strings() []string {
	texts := make([]string, len(p.entries))
	for i, e := range p.entries {
		texts[i] = e.String()
	}
	return texts
}

// ErrNoProxy refuses a list that needs a proxy to a sandbox that has none.
var ErrNoProxy = errors.New("a sandbox that was created with no egress list cannot filter by SNI and Host; " +
	"narrow it to addresses or to nothing, or create it with --allow-egress")

// NeedsProxy reports whether a name is allowed at one of [CheckedPorts].
func (p *Policy) NeedsProxy() bool {
	return slices.ContainsFunc(p.parts, func(e entry) bool { return e.name != "" && e.port.IsChecked() })
}

// AllowsUDP reports whether any entry opens more than TCP through the proxy.
func (p *Policy) AllowsUDP() bool {
	return slices.ContainsFunc(p.parts, func(e entry) bool { return e.name == "" || !e.port.IsChecked() })
}

// Range is a block of addresses that is open from the start.
type Range struct {
	Prefix netip.Prefix
	Port   Port
}

// Ranges returns the entries that are addresses or ranges.
func (p *Policy) Ranges() []Range {
	var ranges []Range
	for _, e := range p.entries {
		if e.prefix.IsValid() {
			ranges = append(ranges, Range{e.prefix, e.port})
		}
	}
	return ranges
}

// Lists reports whether an address or a range among the entries allows to.
func (p *Policy) Lists(to netip.AddrPort) bool {
	return p.allows(entry{prefix: netip.PrefixFrom(to.Addr(), to.Addr().BitLen()), port: Port(to.Port())})
}

// Ports returns the ports to open at the addresses of name. There are none
// if the name is denied.
func (p *Policy) Ports(name Name) []Port {
	var ports []Port
	for _, e := range p.parts {
		if e.matches(name) && !slices.Contains(ports, e.port) {
			ports = append(ports, e.port)
		}
	}
	return ports
}

// isBare reports whether an entry with no port allows name.
func (p *Policy) isBare(name Name) bool {
	return slices.ContainsFunc(p.entries, func(e entry) bool { return e.port == AnyPort && e.matches(name) })
}

// AcceptsAnswer reports whether an allowed name may lead to address. Whoever
// runs a domain chooses its answers, so an address that is not on the public
// internet must be listed as well.
func (p *Policy) AcceptsAnswer(address netip.Addr) bool {
	return isPublic(address) || slices.ContainsFunc(p.entries, func(e entry) bool { return e.prefix.Contains(address) })
}

// internal holds what is not public, though netip counts it as global and
// not private.
var internal = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),    // carrier NAT, and Alibaba Cloud's metadata
	netip.MustParsePrefix("168.63.129.16/32"), // Azure's host agent
	netip.MustParsePrefix("192.0.0.0/24"),     // protocol assignments, and Oracle's old metadata
	netip.MustParsePrefix("198.18.0.0/15"),    // benchmarking, often used as a private range
	netip.MustParsePrefix("240.0.0.0/4"),      // reserved, and used for pods
	netip.MustParsePrefix("2001::/32"),        // Teredo, which embeds an IPv4 address
	netip.MustParsePrefix("2002::/16"),        // 6to4, likewise
}

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
)

func isPublic(address netip.Addr) bool {
	if nat64.Contains(address) {
		return isPublic(netip.AddrFrom4([4]byte(address.AsSlice()[12:])))
	}
	if address.Is6() && !globalIPv6.Contains(address) {
		return false
	}
	return address.IsGlobalUnicast() && !address.IsPrivate() &&
		!slices.ContainsFunc(internal, func(p netip.Prefix) bool { return p.Contains(address) })
}
