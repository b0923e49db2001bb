package egress

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func clients(t *testing.T, list string) Clients {
	t.Helper()
	parsed, err := ParseClients(strings.Fields(list))
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestParseClients(t *testing.T) {
	for entry, want := range map[string]string{
		" Host ":          "host",
		"192.0.2.7":       "192.0.2.7",
		"192.0.2.0/24":    "192.0.2.0/24",
		"2001:DB8::/32":   "[2001:db8::/32]",
		"[2001:db8::7]":   "[2001:db8::7]",
		"":                "it is empty",
		"example.com":     "a client has no name",
		"localhost":       `or "host"`,
		"192.0.2.7:80":    "leave the port out",
		"[2001:db8::]:80": "leave the port out",
		"192.0.2.7/24":    "write 192.0.2.0/24 for the range",
		"192.0.2":         "not a valid address",
	} {
		got, err := ParseClients([]string{entry})
		if got.String() != want && !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q gave %v, %v; want %s", entry, got, err, want)
		}
	}
	if _, err := ParseClients(slices.Repeat([]string{"host"}, maxEntries+1)); err == nil {
		t.Error("a list over the limit was taken")
	}
}

func TestClientsNarrow(t *testing.T) {
	for _, c := range []struct{ a, b, both string }{
		{"host", "", "nobody"},
		{"host 10.0.0.0/8", "host", "host"},
		{"host", "0.0.0.0/0", "nobody"},
		{"10.0.0.0/8 192.0.2.7", "10.1.0.0/16 192.0.2.0/24 ::/0", "192.0.2.7, 10.1.0.0/16"},
	} {
		a, b := clients(t, c.a), clients(t, c.b)
		both := a.Intersect(b)
		if both.String() != c.both || !both.Within(a) || !both.Within(b) || a.Within(b) {
			t.Errorf("%v and %v share %v, want %s; the first is within the second: %t", a, b, both, c.both, a.Within(b))
		}
	}
}
