package egress

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestANameWithNoPortStandsForTwoPorts(t *testing.T) {
	for _, c := range []struct {
		outer, inner string
		within       bool
		common       string
	}{
		{"a.test:80 a.test:443", "a.test", true, "a.test:80 a.test:443"},
		{"a.test", "a.test:443 a.test:80", true, "a.test"},
		{"*.test:80 a.test:443", "a.test", true, "a.test:443 a.test"},
		{"*.test", "*.a.test b.test", true, "*.a.test b.test"},
		{"*.test:443", "a.test", false, "a.test:443"},
		{"a.test", "a.test:8443", false, ""},
		{"*.test", "a.test:22 a.test:80", false, "a.test:80"},
		{"192.0.2.1", "192.0.2.1:8443", true, "192.0.2.1:8443"},
		{"192.0.2.1:80 192.0.2.1:443", "192.0.2.1", false, "192.0.2.1:80 192.0.2.1:443"},
	} {
		outer := parsed(t, c.outer)
		if _, err := outer.Narrow(strings.Fields(c.inner)); (err == nil) != c.within {
			t.Errorf("narrowing %q to %q gave %v", c.outer, c.inner, err)
		}
		if got := strings.Join(outer.Intersect(parsed(t, c.inner)).Strings(), " "); got != c.common {
			t.Errorf("%q and %q have %q in common, want %q", c.outer, c.inner, got, c.common)
		}
	}
	if _, err := parsed(t, "*.test").Narrow([]string{"a.test:22"}); !strings.Contains(fmt.Sprint(err), "only 80 and 443") {
		t.Errorf("the refusal does not say why: %v", err)
	}
}

func TestMissingEntry(t *testing.T) {
	grants := NewGrants(parsed(t, "*.a.test x.a.test:22 b.test:443"))
	for name, address := range map[Name]string{"x.a.test": "192.0.2.1", "b.test": "192.0.2.2"} {
		if _, err := grants.Learn(name, netip.MustParseAddr(address)); err != nil {
			t.Fatal(err)
		}
	}
	for to, want := range map[string]string{
		"192.0.2.1:8443": "x.a.test:8443", "192.0.2.1:443": "", "192.0.2.1:22": "", "192.0.2.1:0": "", "192.0.2.2:8443": "", "192.0.2.3:8443": "",
	} {
		if got := grants.MissingEntry(netip.MustParseAddrPort(to)); got != want {
			t.Errorf("%s lacks %q, want %q", to, got, want)
		}
	}
}
