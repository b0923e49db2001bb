package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Port is a TCP and UDP port.
type Port uint16

const (
	// AnyPort is that of an entry that names none. For an address it stands for
	// ping and every port but [DNSPort], and for a name for [CheckedPorts].
	AnyPort Port = 0
	// DNSPort is open only where an entry names it: a resolver that the guest
	// can reach by itself would carry the names that the policy denies.
	DNSPort Port = 53
)

// CheckedPorts are those at which a connection that only a name allows must
// state that name: HTTP's and HTTPS's.
var CheckedPorts = []Port{80, 443}

// IsChecked reports whether p is among [CheckedPorts].
func (p Port) IsChecked() bool { return slices.Contains(CheckedPorts, p) }

func (p Port) covers(other Port) bool {
	return p == other || p == AnyPort && other != DNSPort
}

// Name is a host name in lower case, with no final dot. Only [ParseName]
// makes one, so the name that is checked is the name that is used.
type Name string

const (
	maxNameLength  = 253
	maxLabelLength = 63
)

// ParseName checks and normalises a host name.
func ParseName(text string) (Name, error) {
	text = strings.TrimSuffix(text, ".")
	if len(text) > maxNameLength {
		return "", fmt.Errorf("a name has at most %d characters", maxNameLength)
	}
	for label := range strings.SplitSeq(text, ".") {
		if label == "" || len(label) > maxLabelLength {
			return "", fmt.Errorf("each part of a name has 1 to %d characters", maxLabelLength)
		}
		for _, r := range label {
			switch {
			case 'a' <= r && r <= 'z', 'A' <= r && r <= 'Z', '0' <= r && r <= '9', r == '-', r == '_':
			case r == '*':
				return "", errors.New("a wildcard stands only at the front, as in *.example.com")
			case r > '~':
				return "", errors.New("write an international name in its xn-- form")
			default:
				return "", fmt.Errorf("a name cannot hold %q", r)
			}
		}
	}
	return Name(strings.ToLower(text)), nil
}

// entry is one HOST[:PORT]. It has either a name or a prefix.
type entry struct {
	name Name
	// wildcard makes the entry stand for all that is below name, at any
	// depth, and not for name itself.
	wildcard bool
	prefix   netip.Prefix
	port     Port
}

func parseEntry(text string) (entry, error) {
	if text == "" {
		return entry{}, errors.New("it is empty")
	}
	if strings.Contains(text, "://") {
		return entry{}, errors.New("write HOST[:PORT], not a URL")
	}
	host, port, err := splitPort(text)
	if err != nil {
		return entry{}, err
	}
	if isNumeric(host) {
		prefix, err := parsePrefix(host)
		return entry{prefix: prefix, port: port}, err
	}
	if host == "*" {
		return entry{}, errors.New("a wildcard needs a domain, as in *.example.com")
	}
	host, wildcard := strings.CutPrefix(host, "*.")
	name, err := ParseName(host)
	if err == nil && isNumeric(string(name)) {
		err = errors.New("a wildcard cannot stand in an address; write a range, as in 192.0.2.0/24")
	}
	return entry{name: name, wildcard: wildcard, port: port}, err
}

// splitPort also takes the brackets off an IPv6 address or range.
func splitPort(text string) (host string, port Port, err error) {
	var digits string
	var hasPort bool
	switch {
	case text[0] == '[':
		var rest string
		var closed bool
		host, rest, closed = strings.Cut(text[1:], "]")
		if strings.HasPrefix(rest, "/") {
			bits, _, _ := strings.Cut(rest, ":")
			host, rest = host+bits, rest[len(bits):]
		}
		digits, hasPort = strings.CutPrefix(rest, ":")
		if !closed || !strings.Contains(host, ":") || rest != "" && !hasPort {
			return "", 0, errors.New("brackets hold an IPv6 address or range, as in [2001:db8::1]:443")
		}
	case strings.Count(text, ":") > 1:
		// 2001:db8::1:443 is a valid address, and hardly the one that was meant.
		return "", 0, errors.New("put an IPv6 address or range in brackets, as in [2001:db8::1]:443")
	default:
		host, digits, hasPort = strings.Cut(text, ":")
	}
	if !hasPort {
		return host, AnyPort, nil
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || number == 0 {
		return "", 0, errors.New("the port must be a number from 1 to 65535")
	}
	return host, Port(number), nil
}

// isNumeric reports whether host is meant as an address or a range, well
// formed or not. No top-level domain is a number.
func isNumeric(host string) bool {
	address, _, _ := strings.Cut(host, "/")
	return strings.Contains(host, ":") || address != "" && strings.Trim(address, "0123456789.") == ""
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if !strings.Contains(text, "/") {
		var address netip.Addr
		if address, err = netip.ParseAddr(text); address.Zone() != "" {
			return prefix, errors.New("an address cannot have a zone")
		}
		prefix = netip.PrefixFrom(address, address.BitLen())
	}
	switch {
	case err != nil:
		return prefix, errors.New("it is not a valid address or range")
	case prefix.Addr().Is4In6():
		return prefix, fmt.Errorf("write the IPv4 address as %s", prefix.Addr().Unmap())
	case prefix != prefix.Masked():
		return prefix, fmt.Errorf("write %s for the range, or %s for the one address", prefix.Masked(), prefix.Addr())
	}
	return prefix, nil
}

func (e entry) String() string {
	host := string(e.name)
	switch {
	case e.wildcard:
		host = "*." + host
	case e.prefix.IsSingleIP():
		host = e.prefix.Addr().String()
	case e.prefix.IsValid():
		host = e.prefix.String()
	}
	if e.prefix.Addr().Is6() {
		host = "[" + host + "]"
	}
	if e.port == AnyPort {
		return host
	}
	return host + ":" + strconv.Itoa(int(e.port))
}

func (e entry) matches(name Name) bool {
	if e.wildcard {
		return strings.HasSuffix(string(name), "."+string(e.name))
	}
	return e.name != "" && e.name == name
}

// parts returns what e stands for. A name with no port opens only those at which
// it is checked, since at any other its address may serve every site of a CDN.
func (e entry) parts() (parts []entry) {
	if e.name == "" || e.port != AnyPort {
		return []entry{e}
	}
	for _, port := range CheckedPorts {
		e.port = port
		parts = append(parts, e)
	}
	return parts
}

// covers reports whether e allows all that other does. Both are from [entry.parts].
func (e entry) covers(other entry) bool {
	switch {
	case !e.port.covers(other.port):
		return false
	case other.prefix.IsValid():
		return e.prefix.Contains(other.prefix.Addr()) && e.prefix.Bits() <= other.prefix.Bits()
	case other.wildcard:
		return e.wildcard && (e.name == other.name || e.matches(other.name))
	default:
		return e.matches(other.name)
	}
}
