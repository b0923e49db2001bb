package egress

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func mustParse(t *testing.T, entries ...string) *Policy {
	t.Helper()
	policy, err := Parse(entries)
	if err != nil {
		t.Fatal(err)
	}
	return policy
}

var wellFormed = map[string]string{
	"example.com":            "example.com",
	" Example.COM.:443\r":    "example.com:443",
	"db":                     "db",
	"my_service.1password.x": "my_service.1password.x",
	"*.example.com:80":       "*.example.com:80",
	"192.0.2.1":              "192.0.2.1",
	"192.0.2.1/32:22":        "192.0.2.1:22",
	"192.0.2.0/24:65535":     "192.0.2.0/24:65535",
	"0.0.0.0/0":              "0.0.0.0/0",
	"[2001:DB8:0::1]":        "[2001:db8::1]",
	"[2001:db8::1]:443":      "[2001:db8::1]:443",
	"[2001:db8::/32]:443":    "[2001:db8::/32]:443",
	"[2001:db8::]/32:443":    "[2001:db8::/32]:443",
	"[::/0]":                 "[::/0]",
}

func TestParse(t *testing.T) {
	for text, want := range wellFormed {
		if got := mustParse(t, text, want).Strings(); !slices.Equal(got, []string{want}) {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
	}
}

var malformed = map[string]string{
	"":                              "empty",
	":80":                           "each part",
	"https://example.com":           "not a URL",
	"example.com/path":              "cannot hold '/'",
	"a.com,b.com":                   "cannot hold ','",
	"example.com\x00.evil.test":     `cannot hold '\x00'`,
	"a..com":                        "each part",
	"example.com..":                 "each part",
	strings.Repeat("a", 64):         "each part",
	strings.Repeat("a.", 127) + "a": "at most 253",
	"bücher.example":                "xn--",
	"\u212a.example":                "xn--", // the Kelvin sign, whose lower case is k
	"*":                             "needs a domain",
	"a.*.com":                       "only at the front",
	"*example.com":                  "only at the front",
	"*.2.1":                         "write a range",
	"example.com:":                  "port must be",
	"example.com:0":                 "port must be",
	"example.com:65536":             "port must be",
	"example.com:https":             "port must be",
	"192.0.2":                       "not a valid address",
	"192.0.2.256":                   "not a valid address",
	"192.0.2.010":                   "not a valid address",
	"192.0.2.0/33":                  "not a valid address",
	"192.0.2.7/24":                  "192.0.2.0/24 for the range",
	"2001:db8::1:443":               "in brackets",
	"[2001:db8::1":                  "brackets hold",
	"[2001:db8::1]443":              "brackets hold",
	"[example.com]":                 "brackets hold",
	"[fe80::1%eth0]":                "zone",
	"[::ffff:192.0.2.1]":            "as 192.0.2.1",
}

func TestParseRefuses(t *testing.T) {
	for text, want := range malformed {
		if _, err := Parse([]string{"example.com", text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want an error with %q", text, err, want)
		}
	}
	if _, err := Parse(slices.Repeat([]string{"a"}, maxEntries+1)); err == nil {
		t.Error("a list over the limit was accepted")
	}
}

func TestNarrow(t *testing.T) {
	operator := mustParse(t, "one.test:443", "*.many.test", "192.0.2.0/24", "[2001:db8::/32]:22", "198.51.100.1:53")
	for text, want := range map[string]bool{
		"ONE.test:443":       true,
		"one.test":           false,
		"one.test:80":        false,
		"a.one.test:443":     false,
		"*.one.test:443":     false,
		"*.many.test:80":     true,
		"a.b.many.test":      true,
		"*.a.many.test":      true,
		"a.many.test:22":     false,
		"*.many.test:8443":   false,
		"many.test":          false,
		"xmany.test":         false,
		"*.test":             false,
		"192.0.2.128/25:80":  true,
		"192.0.2.0/23":       false,
		"192.0.2.1:53":       false,
		"198.51.100.1:53":    true,
		"[2001:db8::1]:22":   true,
		"[2001:db8::1]":      false,
		"[::/0]:22":          false,
		"not a host":         false,
		"203.0.113.1:443":    false,
		"[::c000:200/120]":   false,
		"a.many.test.evil.x": false,
	} {
		narrowed, err := operator.Narrow([]string{"one.test:443", text})
		if (err == nil) != want || want && !slices.Equal(narrowed.Strings(), mustParse(t, "one.test:443", text).Strings()) {
			t.Errorf("narrowing to %q gave %v, %v", text, narrowed, err)
		}
	}
	if narrowed, err := operator.Narrow(nil); err != nil || narrowed == nil || len(narrowed.Strings()) != 0 {
		t.Errorf("narrowing to nothing gave %v, %v", narrowed, err)
	}
	if _, err := mustParse(t).Narrow([]string{"one.test"}); err == nil {
		t.Error("an empty list was widened")
	}
}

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
		outer := mustParse(t, strings.Fields(c.outer)...)
		if _, err := outer.Narrow(strings.Fields(c.inner)); (err == nil) != c.within {
			t.Errorf("narrowing %q to %q gave %v", c.outer, c.inner, err)
		}
		if got := strings.Join(outer.Intersect(mustParse(t, strings.Fields(c.inner)...)).Strings(), " "); got != c.common {
			t.Errorf("%q and %q have %q in common, want %q", c.outer, c.inner, got, c.common)
		}
	}
	if _, err := mustParse(t, "*.test").Narrow([]string{"a.test:22"}); !strings.Contains(fmt.Sprint(err), "only 80 and 443") {
		t.Errorf("the refusal does not say why: %v", err)
	}
}

func TestPorts(t *testing.T) {
	policy := mustParse(t, "one.test:443", "one.test:22", "*.many.test", "a.many.test:53", "192.0.2.1")
	for name, want := range map[Name][]Port{
		"one.test":           {443, 22},
		"a.many.test":        {80, 443, 53},
		"a.b.many.test":      {80, 443},
		"many.test":          nil,
		"notmany.test":       nil,
		"a.one.test":         nil,
		"one.test.evil.test": nil,
		"192.0.2.1":          nil,
		"":                   nil,
	} {
		if got := policy.Ports(name); !slices.Equal(got, want) {
			t.Errorf("%q has ports %v, want %v", name, got, want)
		}
	}
}

func TestAcceptsAnswer(t *testing.T) {
	policy := mustParse(t, "one.test", "10.1.0.0/16:443", "[fd00::1]")
	for want, addresses := range map[bool][]string{
		true: {"203.0.113.1", "172.32.0.1", "2001:db8::1", "64:ff9b::203.0.113.1", "10.1.2.3", "fd00::1"},
		false: {
			"10.2.0.1", "172.16.0.1", "192.168.1.1", "127.0.0.1", "0.0.0.0", "0.1.2.3", "224.0.0.1", "255.255.255.255",
			"169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "198.18.0.1", "240.0.0.1",
			"::", "::1", "fe80::1", "fec0::1", "fd00::2", "fd00:ec2::254", "ff02::1",
			"::ffff:169.254.169.254", "::ffff:203.0.113.1", "::10.0.0.1", "64:ff9b::169.254.169.254", "2002:a00:1::", "2001::1",
		},
	} {
		for _, address := range addresses {
			if got := policy.AcceptsAnswer(netip.MustParseAddr(address)); got != want {
				t.Errorf("accepting %s is %t", address, got)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, table := range []map[string]string{wellFormed, malformed} {
		for text := range table {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		policy, err := Parse([]string{text})
		if err != nil {
			if strings.ContainsAny(err.Error(), "\n\r\x1b") {
				t.Fatalf("the error is not one plain line: %q", err)
			}
			return
		}
		again, err := policy.Narrow(policy.Strings())
		if err != nil || !slices.Equal(again.entries, policy.entries) {
			t.Fatalf("%q does not survive being written as %q: %v", text, policy.Strings(), err)
		}
	})
}
