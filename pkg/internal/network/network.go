// Package network joins a VM to the network namespace that an engine made
// for its container. It runs in the monitor, which lives in that namespace.
//
// The guest gets a copy of each interface, and nftables rules carry packets
// between the VM's tap and the originals. Under an egress policy the same
// rules filter, out of the reach of the guest's root, and lead to the proxy
// the connections that must state a name.
package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	"github.com/vishvananda/netlink"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/proxy"
	"github.com/csbx/csbx/pkg/internal/network/resolver"
	"github.com/csbx/csbx/pkg/protocol"
)

// Config is what a sandbox's network needs from its monitor.
type Config struct {
	// VMMUser is the uid that may open the tap by name.
	VMMUser int
	// ProxyUser is the uid of the proxy, if the policy needs one.
	ProxyUser int
	// Policy is the first one, and nil where nothing is filtered.
	Policy *egress.Policy
	// Accept may connect in under a policy.
	Accept egress.Clients
	// Uplink is the path of a network namespace from which the proxy makes
	// all of the guest's connections, in place of an engine's interfaces.
	Uplink string
	// Restored says that the guest has had a network before, which must go.
	Restored bool
	// OpenStream opens a stream to the guest, and sends its header.
	OpenStream func(protocol.StreamKind) (net.Conn, error)
	// Configure gives the guest the whole state of its network.
	Configure func(context.Context, protocol.Network) error
	// OnDenied is told of each denied name and address, once. Calls may overlap.
	OnDenied func(protocol.Event)
	// OnLost is told why the proxy has ended or must be ended.
	OnLost func(error)
}

// JoinOptions is what is known of a sandbox only when it starts.
type JoinOptions struct {
	// Resolvers are the name servers of the container's resolv.conf.
	Resolvers []netip.Addr
	// Pod relays connections to localhost in this namespace to the guest's.
	Pod bool
	// HostAddresses are from [HostAddresses].
	HostAddresses []netip.Addr
}

// Network is the host's side of a sandbox's network.
type Network struct {
	config  Config
	rules   *ruleset
	denials *denials
	refuser refuser
	// proxyNet and proxy are nil where the first policy needed no proxy.
	proxyNet *proxyNet
	proxy    *proxy.Proxy
	// exchange puts a query to a resolver.
	exchange func(server netip.AddrPort, query []byte, tcp bool) ([]byte, error)
	// resolvers are those that the guest may ask through [Network.ServeDNS].
	resolvers atomic.Pointer[[]netip.Addr]
	// links are the guest's interfaces, for those who must not wait for mu.
	links atomic.Pointer[[]link]

	// mu guards the rest, and makes changes reach the guest in order.
	mu      sync.Mutex
	options JoinOptions
	joined  bool
	// tap is the tap's index, once there are rules.
	tap int
	// watching says that denied packets are being read.
	watching bool
	// ruled is what the rules were made for, and sent what the guest has.
	ruled layout
	sent  protocol.Network
	// held is closed with the network, last first.
	held []io.Closer
}

// Open claims the caller's network namespace and makes the tap, through which
// nothing passes until [Network.Join]. It needs root and /proc.
func Open(config Config) (*Network, error) {
	lock, err := claim()
	if err != nil {
		return nil, err
	}
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		return nil, errors.Join(fmt.Errorf("bring up lo: %w", err), lock.Close())
	}
	if err := makeTap(config.VMMUser); err != nil {
		return nil, errors.Join(fmt.Errorf("make tap %s: %w", TapName, err), lock.Close())
	}
	n := &Network{config: config, rules: &ruleset{}, denials: &denials{report: config.OnDenied}, exchange: resolver.Exchange}
	n.held, n.denials.missingEntry = []io.Closer{lock, n.rules}, n.rules.missingEntry
	n.resolvers.Store(new([]netip.Addr))
	n.links.Store(new([]link))
	if config.Policy != nil {
		if err := n.openFilter(); err != nil {
			return nil, errors.Join(err, n.Close())
		}
	}
	return n, nil
}

// openFilter does the part of filtering that needs root.
func (n *Network) openFilter() (err error) {
	n.rules.grants = egress.NewGrants(n.config.Policy)
	if n.refuser.File, err = RefusalSocket(); err != nil {
		return err
	}
	n.held = append(n.held, n.refuser)
	if n.config.Policy.NeedsProxy() || n.config.Uplink != "" {
		return n.startProxy()
	}
	return nil
}

// Join gives the guest the namespace's interfaces, and follows their changes
// from then on. It needs CAP_NET_ADMIN and no files.
func (n *Network) Join(ctx context.Context, options JoinOptions) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.held == nil {
		return errors.New("the network is closed")
	}
	if n.joined {
		return nil // A start that was killed got this far.
	}
	n.options = options
	n.rules.mu.Lock()
	n.rules.clients = clients{Clients: n.config.Accept, hostAddresses: options.HostAddresses}
	n.rules.mu.Unlock()
	// Subscribing before the survey leaves no gap for a change to fall into.
	changes, err := subscribe()
	if err != nil {
		return err
	}
	n.held = append(n.held, changes)
	found, err := n.survey()
	if err != nil {
		return err
	}
	if len(found.unsupported) > 0 {
		return found.unsupported[0]
	}
	if options.Pod {
		if err := n.forwardPorts(); err != nil {
			return fmt.Errorf("set up port forwarding: %w", err)
		}
	}
	if err := n.apply(ctx, found); err != nil {
		return err
	}
	n.joined = true
	go n.follow(changes)
	return nil
}

// Sync returns once the guest has every change that the engine has made. The
// guest gets them anyway, but a new process might otherwise be quicker.
func (n *Network) Sync(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.joined {
		return nil
	}
	found, err := n.survey()
	if err != nil {
		return err
	}
	if len(found.unsupported) > len(n.ruled.unsupported) {
		logrus.Warn(errors.Join(found.unsupported...))
	}
	return n.apply(ctx, found)
}

// apply brings first the rules and then the guest in line with found.
func (n *Network) apply(ctx context.Context, found layout) error {
	n.links.Store(&found.links)
	if !reflect.DeepEqual(found.links, n.ruled.links) || !slices.Equal(found.routes, n.ruled.routes) {
		if err := n.connect(found); err != nil {
			return err
		}
	}
	n.ruled = found

	wanted := protocol.Network{Routes: found.routes, Filtered: n.rules.policy() != nil}
	for _, l := range found.links {
		wanted.Interfaces = append(wanted.Interfaces, l.Interface)
	}
	wanted.Resolvers = relayed(n.options.Resolvers, wanted.Filtered)
	if n.joined && n.wantsDockerResolver(wanted) {
		wanted.Resolvers = append(wanted.Resolvers, dockerResolver)
	}
	n.resolvers.Store(&wanted.Resolvers)
	// The guest of a pod must learn its namespace, to forward ports into it.
	if reflect.DeepEqual(wanted, n.sent) && (n.joined || !n.options.Pod && !n.config.Restored) {
		return nil
	}
	if err := n.config.Configure(ctx, wanted); err != nil {
		return fmt.Errorf("configure the guest's network: %w", err)
	}
	n.sent = wanted
	return nil
}

// wantsDockerResolver covers a container that is connected to its first
// user-defined network while it runs. Docker then rewrites its resolv.conf,
// which the monitor can no longer read.
func (n *Network) wantsDockerResolver(wanted protocol.Network) bool {
	return !slices.Contains(wanted.Resolvers, dockerResolver) &&
		(len(wanted.Interfaces) > len(n.sent.Interfaces) || slices.Contains(n.sent.Resolvers, dockerResolver))
}

// connect puts the rules for found in place, and only then brings the tap up.
func (n *Network) connect(found layout) error {
	tap, err := netlink.LinkByName(TapName)
	if err != nil {
		return fmt.Errorf("find tap %s: %w", TapName, err)
	}
	n.tap = tap.Attrs().Index
	if n.rules.policy() != nil {
		if err := n.prepareFilter(); err != nil {
			return err
		}
	}
	if err := n.rules.install(n.tap, found); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(tap); err != nil {
		return fmt.Errorf("bring up tap %s: %w", TapName, err)
	}
	return nil
}

// prepareFilter makes, once, what the rules of a policy lead to.
func (n *Network) prepareFilter() (err error) {
	if n.watching {
		return nil
	}
	if n.rules.checksumVeth, err = makeChecksumVeth(); err != nil {
		return err
	}
	return n.watchDenials(n.tap)
}

// Close removes the devices and the rules. A monitor may just exit instead, and
// leave the devices to [Cleanup].
func (n *Network) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.held == nil {
		return nil
	}
	err := removeOwnLinks()
	for _, held := range slices.Backward(n.held) {
		err = errors.Join(err, held.Close())
	}
	n.held, n.joined = nil, false
	return err
}
