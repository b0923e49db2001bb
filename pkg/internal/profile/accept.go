package profile

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// Accept says who may connect in. Its zero value is the container's gateways.
type Accept struct {
	// From, unless nil, lists them. An empty list is nobody.
	From []netip.Prefix
	// OnlyGateways leaves of From the container's gateways, which are not known yet.
	OnlyGateways bool
}

// within returns whom both accept.
func (a Accept) within(b Accept) Accept {
	switch {
	case a.From == nil:
		return Accept{From: b.From, OnlyGateways: b.From != nil}
	case b.From == nil:
		return b.within(a)
	}
	both := Accept{From: []netip.Prefix{}, OnlyGateways: a.OnlyGateways || b.OnlyGateways}
	for _, x := range a.From {
		for _, y := range b.From {
			// Of two ranges that overlap, one holds the other.
			switch {
			case !x.Overlaps(y):
			case x.Bits() >= y.Bits():
				both.From = append(both.From, x)
			default:
				both.From = append(both.From, y)
			}
		}
	}
	return both
}

// source is an address or a range of them.
type source netip.Prefix

func (s *source) UnmarshalTOML(raw []byte) error { return stricttoml.Scalar(raw, s) }

func (s *source) UnmarshalText(raw []byte) error {
	text := string(raw)
	prefix, err := netip.ParsePrefix(text)
	if address, notOne := netip.ParseAddr(text); notOne == nil && !strings.Contains(text, "%") {
		prefix, err = address.Prefix(address.BitLen())
	}
	switch {
	case err != nil:
		return fmt.Errorf(`%.64q is neither an address nor a range such as "10.0.0.0/8"; names and ports cannot be accepted`, text)
	case prefix.Addr().Is4In6():
		return fmt.Errorf("%q would match nobody; write it as an IPv4 address", text)
	case prefix != prefix.Masked():
		return fmt.Errorf("%q could mean %q or %q; write one of them", text, prefix.Addr(), prefix.Masked())
	}
	*s = source(prefix)
	return nil
}
