package egress

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// hostClient is the entry for [Clients.Host].
const hostClient = "host"

// Clients are those who may connect to a sandbox that has an egress list. The
// zero value is nobody. Its keys are part of the stored state.
type Clients struct {
	// Host is the machine that runs the sandbox, at whichever address it uses.
	Host   bool           `json:"host,omitempty"`
	Ranges []netip.Prefix `json:"ranges,omitempty"`
}

// DefaultClients hold unless a profile names others.
var DefaultClients = Clients{Host: true}

// ParseClients reads addresses, ranges and the word "host".
func ParseClients(entries []string) (Clients, error) {
	if len(entries) > maxEntries {
		return Clients{}, fmt.Errorf("a list of %d clients is over the limit of %d; use ranges", len(entries), maxEntries)
	}
	var clients Clients
	for _, text := range entries {
		if err := clients.add(strings.TrimSpace(text)); err != nil {
			return Clients{}, fmt.Errorf("invalid client %.300q: %w", text, err)
		}
	}
	return clients, nil
}

func (c *Clients) add(text string) error {
	if strings.EqualFold(text, hostClient) {
		c.Host = true
		return nil
	}
	if strings.Count(text, ":") > 1 && !strings.HasPrefix(text, "[") {
		text = "[" + text + "]" // No port can be meant, so brackets are optional.
	}
	parsed, err := parseEntry(text)
	switch {
	case err != nil:
		return err
	case !parsed.prefix.IsValid():
		return fmt.Errorf("write an address, a range or %q; a client has no name", hostClient)
	case parsed.port != AnyPort:
		return errors.New("leave the port out; a client may connect to any")
	}
	c.addRange(parsed.prefix)
	return nil
}

func (c *Clients) addRange(prefix netip.Prefix) {
	if !c.cover(prefix) {
		c.Ranges = append(c.Ranges, prefix)
	}
}

func (c Clients) cover(prefix netip.Prefix) bool {
	return slices.ContainsFunc(c.Ranges, func(r netip.Prefix) bool { return r.Bits() <= prefix.Bits() && r.Contains(prefix.Addr()) })
}

// Within reports whether outer has all of c.
func (c Clients) Within(outer Clients) bool {
	return (!c.Host || outer.Host) && !slices.ContainsFunc(c.Ranges, func(r netip.Prefix) bool { return !outer.cover(r) })
}

// Intersect returns those that both have.
func (c Clients) Intersect(other Clients) Clients {
	both := Clients{Host: c.Host && other.Host}
	for _, prefix := range slices.Concat(c.Ranges, other.Ranges) {
		if c.cover(prefix) && other.cover(prefix) {
			both.addRange(prefix)
		}
	}
	return both
}

func (c Clients) String() string {
	var entries []string
	if c.Host {
		entries = append(entries, hostClient)
	}
	for _, prefix := range c.Ranges {
		entries = append(entries, entry{prefix: prefix}.String())
	}
	return cmp.Or(strings.Join(entries, ", "), "nobody")
}
