package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// link is an interface that the engine gave the container.
type link struct {
	index int
	protocol.Interface
	// toHost says that its other end is the host's, and with that its gateways.
	// Those of a macvlan, say, are routers.
	toHost bool
}

func (l link) has(address netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(own netip.Prefix) bool { return own.Addr() == address })
}

// layout is what the engine has put in the namespace.
type layout struct {
	links  []link
	routes []protocol.Route
	// unsupported says why each interface that is not among links is not.
	unsupported []error
}

func (l layout) linkWhere(match func(link) bool) (link, bool) {
	if i := slices.IndexFunc(l.links, match); i >= 0 {
		return l.links[i], true
	}
	return link{}, false
}

// survey reads the namespace, again if it changes meanwhile.
func (n *Network) survey() (layout, error) {
	if n.config.Uplink != "" {
		return n.proxyNet.layout(), nil
	}
	for tries := 1; ; tries++ {
		found, err := surveyOnce()
		if err == nil {
			return found, nil
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) || tries == 10 {
			return layout{}, fmt.Errorf("read the network namespace: %w", err)
		}
	}
}

func surveyOnce() (layout, error) {
	var found layout
	devices, err := netlink.LinkList()
	if err != nil {
		return found, err
	}
	for _, device := range devices {
		attrs := device.Attrs()
		if attrs.Flags&net.FlagUp == 0 || attrs.Flags&net.FlagLoopback != 0 || isOwnLink(attrs.Name) {
			continue
		}
		if attrs.EncapType != "ether" || len(attrs.HardwareAddr) != len(protocol.MAC{}) {
			found.unsupported = append(found.unsupported,
				fmt.Errorf("interface %s (%s) cannot be passed to a VM, because it is not Ethernet", attrs.Name, device.Type()))
			continue
		}
		mac := protocol.MAC(attrs.HardwareAddr)
		if twin, ok := found.linkWhere(func(l link) bool { return l.MAC == mac }); ok {
			found.unsupported = append(found.unsupported,
				fmt.Errorf("interface %s cannot be passed to a VM, because %s has its MAC address; give each its own", attrs.Name, twin.Name))
			continue
		}
		next := link{attrs.Index, protocol.Interface{Name: attrs.Name, MAC: mac, MTU: attrs.MTU}, device.Type() == "veth" || device.Type() == "netkit"}
		if next.Addresses, err = addressesOf(device); err != nil {
			return found, err
		}
		if next.Neighbours, err = neighboursOf(device); err != nil {
			return found, err
		}
		found.links = append(found.links, next)
	}
	if len(found.links) == 0 {
		return found, nil
	}
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, route := range routes {
		if converted, ok := found.convertRoute(route); ok {
			found.routes = append(found.routes, converted)
		}
	}
	return found, err
}

func addressesOf(device netlink.Link) ([]netip.Prefix, error) {
	addresses, err := netlink.AddrList(device, netlink.FAMILY_ALL)
	var prefixes []netip.Prefix
	for _, address := range addresses {
		if address.Flags&unix.IFA_F_DADFAILED == 0 {
			prefixes = append(prefixes, toPrefix(address.IPNet))
		}
	}
	return prefixes, err
}

func neighboursOf(device netlink.Link) ([]protocol.Neighbour, error) {
	entries, err := netlink.NeighList(device.Attrs().Index, netlink.FAMILY_ALL)
	var neighbours []protocol.Neighbour
	for _, entry := range entries {
		if entry.State&unix.NUD_PERMANENT != 0 && len(entry.HardwareAddr) == len(protocol.MAC{}) {
			neighbours = append(neighbours, protocol.Neighbour{Address: toAddr(entry.IP), MAC: protocol.MAC(entry.HardwareAddr)})
		}
	}
	slices.SortFunc(neighbours, func(a, b protocol.Neighbour) int { return a.Address.Compare(b.Address) })
	return neighbours, err
}

// convertRoute leaves out a route over an interface that the guest lacks. Of
// several paths it takes the first.
func (l layout) convertRoute(route netlink.Route) (protocol.Route, bool) {
	if route.Dst == nil {
		return protocol.Route{}, false
	}
	if len(route.MultiPath) > 0 {
		path := route.MultiPath[0]
		route.LinkIndex, route.Gw, route.Via, route.Flags = path.LinkIndex, path.Gw, path.Via, path.Flags
	}
	if via, ok := route.Via.(*netlink.Via); ok {
		route.Gw = via.Addr
	}
	converted := protocol.Route{
		Destination: toPrefix(route.Dst),
		Gateway:     toAddr(route.Gw),
		Source:      toAddr(route.Src),
		OnLink:      route.Flags&unix.RTNH_F_ONLINK != 0,
		Metric:      route.Priority,
		MTU:         route.MTU,
		Type:        uint8(route.Type),
		Scope:       uint8(route.Scope),
		Origin:      uint8(route.Protocol),
	}
	switch route.Type {
	case unix.RTN_BLACKHOLE, unix.RTN_UNREACHABLE, unix.RTN_PROHIBIT:
		return converted, true
	case unix.RTN_UNICAST:
		over, ok := l.linkWhere(func(l link) bool { return l.index == route.LinkIndex })
		converted.Interface = over.Name
		return converted, ok
	}
	return converted, false
}

func toAddr(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}

func toPrefix(block *net.IPNet) netip.Prefix {
	bits, _ := block.Mask.Size()
	return netip.PrefixFrom(toAddr(block.IP), bits)
}
