package network

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/pkg/protocol"
)

// The proxy network is a namespace that poses as every server, and hands each
// connection to the proxy. The container's own could not answer the guest,
// whose addresses it has too. A veth pair leads from toProxyNet to inProxyNet.
const toProxyNet, inProxyNet = "csbx3", "sandbox"

var proxyMAC = protocol.MAC{0x02, 'c', 's', 'b', 'x', 3}

// proxyNet lasts as long as its rules and its listeners.
type proxyNet struct {
	// device is the index of toProxyNet.
	device    int
	rules     io.Closer
	listeners []*os.File
}

// makeProxyNet needs root and /proc.
func makeProxyNet() (*proxyNet, error) {
	// A killed sandbox may have left one.
	if err := removeLink(toProxyNet); err != nil {
		return nil, err
	}
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer home.Close()
	p := &proxyNet{}
	if err = thread.Dispose(func() error { return p.populate(home) }); err == nil {
		p.device, err = raise(toProxyNet)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a network for the egress proxy: %w", err), p.Close())
	}
	return p, nil
}

// populate moves its thread to the new namespace.
func (p *proxyNet) populate(home *os.File) error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = inProxyNet, proxyMAC[:], math.MaxUint16
	pair := netlink.NewVeth(attrs)
	pair.PeerName, pair.PeerNamespace = toProxyNet, netlink.NsFd(home.Fd())
	if err := netlink.LinkAdd(pair); err != nil {
		return fmt.Errorf("make a veth pair, which needs the veth module: %w", err)
	}
	_, loErr := raise("lo")
	device, err := raise(inProxyNet)
	if err := errors.Join(loErr, err, netlink.LinkSetARPOff(pair)); err != nil {
		return err
	}

	const chain = "divert"
	batch := &nft.Batch{}
	batch.AddTable(stackTable)
	batch.AddHook(stackTable, chain, nft.Hook{Number: unix.NF_INET_PRE_ROUTING, Drop: true})
	for _, version := range families {
		port, err := p.takeAll(version, device)
		if version.suffix == ipv6.suffix && (errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EACCES)) {
			continue // The host has IPv6 turned off.
		} else if err != nil {
			return fmt.Errorf("take connections over IPv%s: %w", version.suffix, err)
		}
		batch.AddRule(stackTable, chain, version.is(), nft.Protocol.Is(unix.IPPROTO_TCP), nft.Divert(version.destination, port), nft.Accept())
	}
	rules, err := nft.Dial()
	if err != nil {
		return err
	}
	p.rules = rules
	if err := rules.Commit(batch); err != nil {
		return errors.New("nftables refused a rule that needs nft_tproxy: " + describe(err))
	}
	return nil
}

// takeAll makes all that comes in by device local, and sends all else out by
// it. It returns the port of a new listener.
func (p *proxyNet) takeAll(version family, device int) (uint16, error) {
	const localTable = 100
	everywhere := netip.PrefixFrom(version.loopback, 0).Masked()
	listener, err := listenTransparently(everywhere.Addr())
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	block := &net.IPNet{IP: everywhere.Addr().AsSlice(), Mask: net.CIDRMask(0, everywhere.Addr().BitLen())}
	rule := netlink.NewRule()
	rule.Family, rule.IifName, rule.Table = nl.GetIPFamily(block.IP), inProxyNet, localTable
	if err := errors.Join(
		netlink.RouteAdd(&netlink.Route{Dst: block, LinkIndex: device, Scope: unix.RT_SCOPE_LINK}),
		netlink.RouteAdd(&netlink.Route{Dst: block, LinkIndex: loopbackIndex, Scope: unix.RT_SCOPE_HOST, Table: localTable, Type: unix.RTN_LOCAL}),
		netlink.RuleAdd(rule),
	); err != nil {
		return 0, err
	}
	file, err := listener.File()
	if err != nil {
		return 0, err
	}
	p.listeners = append(p.listeners, file)
	return portOf(listener.Addr()), nil
}

// Close leaves the listeners to whoever else has them.
func (p *proxyNet) Close() (err error) {
	for _, listener := range p.listeners {
		err = errors.Join(err, listener.Close())
	}
	if p.rules != nil {
		err = errors.Join(err, p.rules.Close())
	}
	return err
}

// layout is the network of a guest that has no way out but the proxy.
//
// Its IPv4 address is from a range that is meant for a host's own translator,
// and so is no server's. With a private IPv6 address, clients try IPv4 first.
func (p *proxyNet) layout() layout {
	own := link{index: p.device, Interface: protocol.Interface{Name: "eth0", MAC: protocol.MAC{0x02, 'c', 's', 'b', 'x', 4}, MTU: 1500}}
	var routes []protocol.Route
	for _, address := range []string{"192.0.0.2/32", "fd63:7362:7800::2/128"}[:len(p.listeners)] {
		prefix := netip.MustParsePrefix(address)
		own.Addresses = append(own.Addresses, prefix)
		routes = append(routes, protocol.Route{
			Destination: netip.PrefixFrom(prefix.Addr(), 0).Masked(), Interface: own.Name, Type: unix.RTN_UNICAST, Scope: unix.RT_SCOPE_LINK,
		})
	}
	return layout{links: []link{own}, routes: routes}
}
