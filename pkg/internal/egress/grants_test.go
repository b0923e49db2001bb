package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestReach(t *testing.T) {
	const first = "a.test b.test:443 *.c.test:22 10.0.0.0/8:8080 127.0.0.1 0.0.0.0 [::/0]:8080"
	wide := NewGrants(mustParse(t, strings.Fields(first)...))
	for _, answer := range []string{
		"a.test 192.0.2.1", "a.test 192.0.2.2", "a.test 2001:db8::1", "a.test 127.0.0.1", "a.test 169.254.169.254",
		"b.test 192.0.2.3", "b.test 10.0.0.1", "x.c.test 192.0.2.4", "denied.test 192.0.2.5",
	} {
		name, address, _ := strings.Cut(answer, " ")
		if _, err := wide.Learn(Name(name), netip.MustParseAddr(address)); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct{ list, to, name, want string }{
		{first, "192.0.2.2:443", "a.test", "[192.0.2.2 2001:db8::1 192.0.2.1]"},
		{first, "192.0.2.1:443", "", "[]"},
		{first, "192.0.2.1:80", "", "[]"},
		{first, "192.0.2.1:53", "", "[]"},
		{first, "192.0.2.1:22", "", "[]"},
		{first, "192.0.2.1:8443", "a.test", "[]"},
		{first, "192.0.2.1:443", "b.test", "[]"},
		{first, "192.0.2.3:443", "b.test", "[192.0.2.3 10.0.0.1]"},
		{first, "192.0.2.3:80", "b.test", "[]"},
		{first, "192.0.2.4:22", "", "[192.0.2.4]"},
		{first, "192.0.2.4:443", "x.c.test", "[]"},
		{first, "192.0.2.5:443", "denied.test", "[]"},
		{first, "169.254.169.254:80", "a.test", "[]"},
		{first, "10.0.0.9:8080", "", "[10.0.0.9]"},
		{first, "127.0.0.1:22", "", "[]"},
		{first, "0.0.0.0:22", "", "[]"},
		{first, "[::ffff:127.0.0.1]:8080", "", "[]"},
		{"b.test:443", "192.0.2.3:443", "b.test", "[192.0.2.3]"},
		{"b.test:443", "10.0.0.1:443", "b.test", "[]"},
		{"b.test:443", "192.0.2.1:443", "a.test", "[]"},
		{"a.test:443", "192.0.2.1:22", "", "[]"},
	} {
		grants, err := wide.Under(mustParse(t, strings.Fields(c.list)...))
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(grants.Reach(netip.MustParseAddrPort(c.to), Name(c.name))); got != c.want {
			t.Errorf("under %q, %q at %s reaches %s, want %s", c.list, c.name, c.to, got, c.want)
		}
	}
}

func TestMissingEntry(t *testing.T) {
	grants := NewGrants(mustParse(t, "*.a.test", "x.a.test:22", "b.test:443"))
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

func TestGrantsAreBounded(t *testing.T) {
	grants, address := NewGrants(mustParse(t, "*.test")), netip.MustParseAddr("192.0.2.1")
	for i := range MaxResolved + 1 {
		if _, err := grants.Learn(Name(fmt.Sprint(i, ".test")), address); errors.Is(err, errTooMany) != (i == MaxResolved) {
			t.Fatalf("name %d gave %v", i, err)
		}
	}
	if opened, err := grants.Learn("0.test", address); len(opened) != len(CheckedPorts) {
		t.Errorf("a known name gave %v", err)
	}
}
