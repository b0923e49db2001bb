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

// The front is a network namespace that poses as every server, and hands each
// connection to the checker. The container's own could not answer the guest,
// whose addresses it has too. A veth pair leads from toFront to inFront.
const toFront, inFront = "csbx3", "front"

var frontMAC = protocol.MAC{0x02, 'c', 's', 'b', 'x', 3}

// front lasts as long as its rules and its listeners.
type front struct {
	// device is the index of toFront.
	device    int
	rules     io.Closer
	listeners []*os.File
}

// makeFront needs root and /proc.
func makeFront() (*front, error) {
	// A killed sandbox may have left one.
	if err := removeLink(toFront); err != nil {
		return nil, err
	}
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer home.Close()
	f := &front{}
	if err = thread.Dispose(func() error { return f.furnish(home) }); err == nil {
		f.device, err = raise(toFront)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a network for the egress checker: %w", err), f.Close())
	}
	return f, nil
}

// furnish moves its thread to the new namespace.
func (f *front) furnish(home *os.File) error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = inFront, frontMAC[:], math.MaxUint16
	pair := netlink.NewVeth(attrs)
	pair.PeerName, pair.PeerNamespace = toFront, netlink.NsFd(home.Fd())
	if err := netlink.LinkAdd(pair); err != nil {
		return fmt.Errorf("make a veth pair, which needs the veth module: %w", err)
	}
	_, loErr := raise("lo")
	device, err := raise(inFront)
	if err := errors.Join(loErr, err, netlink.LinkSetARPOff(pair)); err != nil {
		return err
	}

	const chain = "divert"
	batch := &nft.Batch{}
	batch.AddTable(stackTable)
	batch.AddHook(stackTable, chain, nft.Hook{Number: unix.NF_INET_PRE_ROUTING, Drop: true})
	for _, version := range families {
		port, err := f.takeAll(version, device)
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
	f.rules = rules
	if err := rules.Commit(batch); err != nil {
		return errors.New("nftables refused a rule that needs nft_tproxy: " + describe(err))
	}
	return nil
}

// takeAll makes all that comes in by device local, and sends all else out by
// it. It returns the port of a new listener.
func (f *front) takeAll(version family, device int) (uint16, error) {
	const localTable = 100
	everywhere := netip.PrefixFrom(version.loopback, 0).Masked()
	listener, err := listenTransparently(everywhere.Addr())
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	block := &net.IPNet{IP: everywhere.Addr().AsSlice(), Mask: net.CIDRMask(0, everywhere.Addr().BitLen())}
	rule := netlink.NewRule()
	rule.Family, rule.IifName, rule.Table = nl.GetIPFamily(block.IP), inFront, localTable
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
	f.listeners = append(f.listeners, file)
	return portOf(listener.Addr()), nil
}

// Close leaves the listeners to whoever else has them.
func (f *front) Close() (err error) {
	for _, listener := range f.listeners {
		err = errors.Join(err, listener.Close())
	}
	if f.rules != nil {
		err = errors.Join(err, f.rules.Close())
	}
	return err
}

// layout is the network of a guest that has no way out but the checker.
//
// Its IPv4 address is from a range that is meant for a host's own translator,
// and so is no server's. With a private IPv6 address, clients try IPv4 first.
func (f *front) layout() layout {
	own := link{f.device, protocol.Interface{Name: "eth0", MAC: protocol.MAC{0x02, 'c', 's', 'b', 'x', 4}, MTU: 1500}}
	var routes []protocol.Route
	for _, address := range []string{"192.0.0.2/32", "fd63:7362:7800::2/128"}[:len(f.listeners)] {
		prefix := netip.MustParsePrefix(address)
		own.Addresses = append(own.Addresses, prefix)
		routes = append(routes, protocol.Route{
			Destination: netip.PrefixFrom(prefix.Addr(), 0).Masked(), Interface: own.Name, Type: unix.RTN_UNICAST, Scope: unix.RT_SCOPE_LINK,
		})
	}
	return layout{links: []link{own}, routes: routes}
}
