package network

import (
	"errors"
	"net/netip"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

// Use is a kind of network, and the netfilter modules that it adds to the
// needs of the plain kind.
type Use struct {
	Name          string
	Modules       []string
	Filtered, Pod bool
	// Checked stands for a list that needs the proxy.
	Checked bool
}

// Uses begins with the plain kind.
var Uses = []Use{
	{Name: "a network", Modules: []string{"nf_tables", "nft_fwd_netdev", "nft_dup_netdev"}},
	{Name: "an egress list", Modules: []string{"nft_limit", "nft_log", "nfnetlink_log"}, Filtered: true},
	{Name: "a name in an egress list", Modules: []string{"nft_tproxy"}, Checked: true},
	{Name: "a pod", Modules: []string{"nft_tproxy"}, Pod: true},
}

// Try installs a sandbox's own rules, for a made-up interface, in the thread's
// network namespace, which must be one that is thrown away.
func (u Use) Try() error {
	if u.Checked {
		f, err := makeProxyNet()
		if err != nil {
			return err
		}
		return f.Close()
	}
	n, err := u.open()
	if err != nil {
		return err
	}
	return n.Close()
}

func (u Use) open() (*Network, error) {
	var config Config
	if u.Filtered {
		config.Policy = &egress.Policy{}
	}
	n, err := Open(config)
	if err != nil {
		return nil, err
	}
	address := netip.MustParsePrefix("192.0.2.2/24")
	err = n.connect(layout{
		links:  []link{{index: loopbackIndex, Interface: protocol.Interface{Name: "lo", Addresses: []netip.Prefix{address}}}},
		routes: []protocol.Route{{Interface: "lo", Destination: address.Masked()}},
	})
	if err == nil && u.Pod {
		err = n.forwardPorts()
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}
