package netconf

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// The VM's NIC, in the agent's namespace, gives up the name that it boots
// with. Linux 6.12 makes no link in another namespace under a name that the
// caller's namespace has.
const bootName, nicName = "eth0", "csbx0"

// find returns the interface of network that is the same device as other.
func find(network protocol.Network, other protocol.Interface) (protocol.Interface, bool) {
	for _, i := range network.Interfaces {
		if i.Name == other.Name && i.MAC == other.MAC {
			return i, true
		}
	}
	return protocol.Interface{}, false
}

// makeInterfaces removes the interfaces that have gone and adds the new ones.
func (s *Stack) makeInterfaces(wanted protocol.Network) error {
	for _, old := range slices.Clone(s.applied.Interfaces) {
		if _, stays := find(wanted, old); stays {
			continue
		}
		if err := proc.InNamespace("net", s.namespace, func() error { return removeInterface(old.Name) }); err != nil {
			return fmt.Errorf("remove interface %s: %w", old.Name, err)
		}
		s.applied.Interfaces = slices.DeleteFunc(slices.Clone(s.applied.Interfaces),
			func(i protocol.Interface) bool { return i.Name == old.Name })
	}
	if len(wanted.Interfaces) == 0 {
		return nil
	}
	nic, err := prepareNIC(slices.MaxFunc(wanted.Interfaces, func(a, b protocol.Interface) int { return a.MTU - b.MTU }).MTU)
	if err != nil {
		return fmt.Errorf("bring up the VM's NIC: %w", err)
	}
	for _, next := range wanted.Interfaces {
		if _, exists := find(s.applied, next); exists {
			continue
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.HardwareAddr, attrs.MTU = next.Name, next.MAC[:], next.MTU
		attrs.ParentIndex, attrs.Namespace = nic, netlink.NsFd(s.namespace.Fd())
		// In private mode the interfaces reach each other only through the host.
		if err := netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_PRIVATE}); err != nil {
			return fmt.Errorf("add interface %s as a macvlan: %w", next.Name, err)
		}
		// It has no MTU here, which tells configure that it is still down.
		s.applied.Interfaces = append(slices.Clip(s.applied.Interfaces), protocol.Interface{Name: next.Name, MAC: next.MAC})
	}
	return nil
}

func removeInterface(name string) error {
	link, err := netlink.LinkByName(name)
	if errors.As(err, &netlink.LinkNotFoundError{}) {
		return nil
	} else if err != nil {
		return err
	}
	return netlink.LinkDel(link)
}

// prepareNIC returns the index of the NIC, which is then up and can carry mtu.
func prepareNIC(mtu int) (int, error) {
	nic, err := netlink.LinkByName(bootName)
	if err == nil {
		err = netlink.LinkSetName(nic, nicName)
	} else {
		nic, err = netlink.LinkByName(nicName)
	}
	if err != nil {
		return 0, err
	}
	if nic.Attrs().MTU < mtu {
		if err := netlink.LinkSetMTU(nic, mtu); err != nil {
			return 0, err
		}
	}
	if nic.Attrs().Flags&net.FlagUp == 0 {
		err = bringUp(nic, false)
	}
	return nic.Attrs().Index, err
}

// bringUp gives the link no IPv6 address of its own making: the NIC must stay
// silent, and an interface gets the host's.
func bringUp(link netlink.Link, arp bool) error {
	err := netlink.LinkSetIP6AddrGenMode(link, nl.IN6_ADDR_GEN_MODE_NONE)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return err
	}
	if !arp {
		if err := netlink.LinkSetARPOff(link); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(link)
}

// configure changes the caller's namespace from old to wanted. It can be
// repeated after a failure.
func configure(old, wanted protocol.Network) error {
	indexes := map[string]int{}
	for _, next := range wanted.Interfaces {
		if !hasIPv6(next.Name) {
			next.Addresses = slices.DeleteFunc(slices.Clone(next.Addresses), func(p netip.Prefix) bool { return p.Addr().Is6() })
			wanted.Routes = slices.DeleteFunc(slices.Clone(wanted.Routes), func(r protocol.Route) bool {
				return r.Interface == next.Name && (r.Destination.Addr().Is6() || r.Gateway.Is6())
			})
		}
		link, err := netlink.LinkByName(next.Name)
		if err == nil {
			before, _ := find(old, next)
			err = configureInterface(link, before, next, !wanted.Filtered)
		}
		if err == nil && wanted.Filtered && !old.Filtered {
			err = netlink.LinkSetARPOff(link) // It may have been up before there was a list.
		}
		if err != nil {
			return fmt.Errorf("configure interface %s: %w", next.Name, err)
		}
		indexes[next.Name] = link.Attrs().Index
	}
	for _, route := range missingFrom(wanted.Routes, old.Routes) {
		if index, exists := indexes[route.Interface]; exists || route.Interface == "" {
			if err := except(netlink.RouteDel(toRoute(route, index)), unix.ESRCH); err != nil {
				return fmt.Errorf("remove the route to %s: %w", route.Destination, err)
			}
		}
	}
	// All are added, since routes vanish with an address or interface that was
	// replaced. A gateway can be used once there is a route to it.
	for _, viaGateway := range []bool{false, true} {
		for _, route := range wanted.Routes {
			if route.Gateway.IsValid() != viaGateway {
				continue
			}
			if err := except(netlink.RouteAppend(toRoute(route, indexes[route.Interface])), unix.EEXIST); err != nil {
				return fmt.Errorf("add the route to %s: %w", route.Destination, err)
			}
		}
	}
	return nil
}

// hasIPv6 is false where the container's sysctls turn IPv6 off, which they do
// in the guest only.
func hasIPv6(name string) bool {
	setting, _ := os.ReadFile("/proc/sys/net/ipv6/conf/" + name + "/disable_ipv6")
	return string(setting) == "0\n"
}

func configureInterface(link netlink.Link, old, wanted protocol.Interface, arp bool) error {
	if old.MTU != wanted.MTU && link.Attrs().MTU != wanted.MTU {
		if err := netlink.LinkSetMTU(link, wanted.MTU); err != nil {
			return err
		}
	}
	if old.MTU == 0 {
		if err := bringUp(link, arp); err != nil {
			return err
		}
	}
	gone := missingFrom(wanted.Addresses, old.Addresses)
	for _, address := range gone {
		if err := except(netlink.AddrDel(link, toAddress(address)), unix.EADDRNOTAVAIL, unix.ENXIO); err != nil {
			return fmt.Errorf("remove address %s: %w", address, err)
		}
	}
	if len(gone) > 0 {
		old = protocol.Interface{Neighbours: old.Neighbours} // A primary address takes its secondaries along.
	}
	for _, address := range missingFrom(old.Addresses, wanted.Addresses) {
		if err := except(netlink.AddrAdd(link, toAddress(address)), unix.EEXIST); err != nil {
			return fmt.Errorf("add address %s: %w", address, err)
		}
	}
	for _, neighbour := range missingFrom(wanted.Neighbours, old.Neighbours) {
		if err := except(netlink.NeighDel(toNeighbour(link, neighbour)), unix.ENOENT); err != nil {
			return fmt.Errorf("remove neighbour %s: %w", neighbour.Address, err)
		}
	}
	for _, neighbour := range wanted.Neighbours {
		if err := netlink.NeighSet(toNeighbour(link, neighbour)); err != nil {
			return fmt.Errorf("add neighbour %s: %w", neighbour.Address, err)
		}
	}
	return nil
}

// missingFrom returns the items that list lacks.
func missingFrom[Item comparable](list, items []Item) []Item {
	return slices.DeleteFunc(slices.Clone(items), func(item Item) bool { return slices.Contains(list, item) })
}

// except returns err, unless it is a harmless one.
func except(err error, harmless ...error) error {
	if slices.ContainsFunc(harmless, func(target error) bool { return errors.Is(err, target) }) {
		return nil
	}
	return err
}

func toBlock(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

// toAddress asks for no duplicate detection, which is the host's business and
// would keep the address from use for a second. The route to the prefix comes
// with the others, if the host has one.
func toAddress(prefix netip.Prefix) *netlink.Addr {
	return &netlink.Addr{IPNet: toBlock(prefix), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
}

func toNeighbour(link netlink.Link, neighbour protocol.Neighbour) *netlink.Neigh {
	return &netlink.Neigh{
		LinkIndex: link.Attrs().Index, State: unix.NUD_PERMANENT,
		IP: neighbour.Address.AsSlice(), HardwareAddr: neighbour.MAC[:],
	}
}

func toRoute(route protocol.Route, index int) *netlink.Route {
	converted := &netlink.Route{
		LinkIndex: index, Dst: toBlock(route.Destination), Src: route.Source.AsSlice(),
		Priority: route.Metric, MTU: route.MTU,
		Type: int(route.Type), Scope: netlink.Scope(route.Scope), Protocol: netlink.RouteProtocol(route.Origin),
	}
	if route.Gateway.Is6() && route.Destination.Addr().Is4() {
		converted.Via = &netlink.Via{AddrFamily: unix.AF_INET6, Addr: route.Gateway.AsSlice()}
	} else {
		converted.Gw = route.Gateway.AsSlice()
	}
	if route.OnLink {
		converted.Flags = unix.RTNH_F_ONLINK
	}
	return converted
}
