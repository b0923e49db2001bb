package network

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/nft"
)

// Only the netdev family can send a frame out of another device, and only the
// inet family sees what the namespace's own stack sends.
var (
	wireTable  = nft.Table{Family: nft.Netdev, Name: "csbx"}
	stackTable = nft.Table{Family: nft.Inet, Name: "csbx"}
)

const (
	fromGuestChain = "from-guest"
	fromStackChain = "from-stack"

	// The namespace's own stack has the same addresses as the guest, and
	// Docker's resolver uses it. So its flows are remembered in ownFlows, and
	// their replies get ownMark, which keeps them from the guest.
	ownFlows    = "own-flows"
	ownMark     = 0x63736278
	maxOwnFlows = 1 << 16

	loopbackIndex = 1

	routerAdvertisement    = 134
	neighbourAdvertisement = 136
)

// ruleset is the sandbox's nftables rules. They end with its connection to
// netfilter, so also when the monitor is killed.
type ruleset struct {
	// checksumVeth is the index of checksumIn, under a policy, and proxyNet that of
	// toProxyNet, if there is a proxy.
	checksumVeth, proxyNet int

	mu   sync.Mutex
	conn *nft.Conn
	// grants is nil where nothing is filtered.
	grants  *egress.Grants
	clients clients
	// hasFilter says that the chains and sets for a policy are there.
	hasFilter bool
	// installs counts the layouts that have been installed.
	installs int
	// linkChains are the chains of the last one, which both tables have.
	linkChains []string
}

// commit needs r.mu.
func (r *ruleset) commit(batch *nft.Batch) (err error) {
	if r.conn == nil {
		if r.conn, err = nft.Dial(); err != nil {
			return err
		}
	}
	return r.conn.Commit(batch)
}

// install replaces the rules in one step.
func (r *ruleset) install(tap int, found layout) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.replace(r.grants, tap, found)
}

// replace needs r.mu.
func (r *ruleset) replace(grants *egress.Grants, tap int, found layout) error {
	batch := &nft.Batch{}
	if r.installs == 0 {
		declare(batch)
	} else {
		batch.Flush(wireTable)
		batch.Flush(stackTable)
	}
	rememberOwnFlows(batch)
	if grants != nil {
		r.filter(batch, grants, tap, found)
	}
	var chains []string
	for _, l := range found.links {
		if l.index == r.proxyNet {
			continue
		}
		// Kernels differ on whether a chain outlives its device, so none is reused.
		chain := fmt.Sprintf("from-%d-%d", l.index, r.installs)
		chains = append(chains, chain)
		keepOwnTraffic(batch, chain, l, tap)
		if grants != nil {
			r.filterInbound(batch, grants.Policy(), chain, tap, found)
		} else {
			bridge(batch, chain, l, tap)
		}
	}
	if err := r.commit(batch); err != nil {
		return fmt.Errorf("nftables refused the sandbox's rules (%s); they need Linux 5.14 or later with nftables' netdev and inet families",
			describe(err))
	}
	r.removeChains(r.linkChains)
	r.linkChains, r.grants, r.hasFilter = chains, grants, grants != nil
	r.installs++
	return nil
}

// describe avoids the words that engines take for a missing command.
func describe(err error) string {
	if errors.Is(err, unix.ENOENT) {
		return "an interface or a kernel module is missing"
	}
	return err.Error()
}

// removeChains only tidies up: the chains are empty, and pass everything on.
func (r *ruleset) removeChains(chains []string) {
	for _, chain := range chains {
		for _, table := range []nft.Table{wireTable, stackTable} {
			batch := &nft.Batch{}
			batch.DeleteChain(table, chain)
			if err := r.commit(batch); err != nil && !errors.Is(err, unix.ENOENT) {
				logrus.WithError(err).Debugf("cannot remove chain %s", chain)
			}
		}
	}
}

// Close removes the rules.
func (r *ruleset) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.conn == nil {
		return nil
	}
	return r.conn.Close()
}

func declare(batch *nft.Batch) {
	batch.AddTable(wireTable)
	batch.AddHook(wireTable, fromGuestChain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: TapName, Drop: true})
	batch.AddTable(stackTable)
	batch.AddHook(stackTable, fromStackChain, nft.Hook{Number: unix.NF_INET_POST_ROUTING, Priority: 200})
	for _, f := range families {
		batch.AddSet(stackTable, ownFlows+f.suffix, sentFlow(f), maxOwnFlows)
	}
}

func sentFlow(f family) nft.Key {
	return nft.Key{f.destination, nft.Protocol, destinationPort, sourcePort}
}

func receivedFlow(f family) nft.Key {
	return nft.Key{f.source, nft.Protocol, sourcePort, destinationPort}
}

func rememberOwnFlows(batch *nft.Batch) {
	batch.AddRule(stackTable, fromStackChain, nft.OutputDevice.Is(nft.Native(loopbackIndex)...), nft.Accept())
	for _, f := range families {
		batch.AddRule(stackTable, fromStackChain, f.is(), nft.Protocol.Is(unix.IPPROTO_UDP),
			sentFlow(f).Remember(ownFlows+f.suffix, 30*time.Second))
		batch.AddRule(stackTable, fromStackChain, f.is(), nft.Protocol.Is(unix.IPPROTO_TCP), tcpFlags.Masked(tcpRST).Is(0),
			sentFlow(f).Remember(ownFlows+f.suffix, 5*time.Minute))
	}
}

// keepOwnTraffic starts the chain for what a link receives, with the rules
// that keep the namespace's own stack working.
func keepOwnTraffic(batch *nft.Batch, chain string, l link, tap int) {
	batch.AddHook(stackTable, chain, nft.Hook{Number: nft.InetIngress, Priority: -1, Device: l.Name})
	batch.AddHook(wireTable, chain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: l.Name})
	for _, f := range families {
		batch.AddRule(stackTable, chain, f.is(), receivedFlow(f).In(ownFlows+f.suffix), nft.Mark.Set(nft.Native(ownMark)...))
	}
	batch.AddRule(wireTable, chain, nft.Mark.Is(nft.Native(ownMark)...), nft.Accept())
	// The guest tells its interfaces apart by destination alone. A frame for
	// another MAC address could turn up on the wrong one.
	batch.AddRule(wireTable, chain, isGroupMAC(false), destinationMAC.IsNot(l.MAC[:]...), nft.Drop())
	for _, f := range families {
		for _, kind := range f.icmpErrors {
			batch.AddRule(wireTable, chain, f.isICMP(kind), nft.Copy(tap), nft.Accept())
		}
	}
}

func isGroupMAC(group bool) nft.Expr {
	bit := nft.Link(0, 1).Masked(1)
	if group {
		return bit.Is(1)
	}
	return bit.Is(0)
}

// bridge passes frames between a link and the guest, unfiltered.
func bridge(batch *nft.Batch, chain string, l link, tap int) {
	batch.AddRule(wireTable, fromGuestChain, sourceMAC.Is(l.MAC[:]...), nft.Forward(l.index))

	// A broadcast would reach all of the guest's interfaces, and so cross
	// from one network to another.
	batch.AddRule(wireTable, chain, isGroupMAC(true), destinationMAC.Set(l.MAC[:]...))
	// The guest answers questions for both stacks, and both hear the answers.
	arpReply := nft.All(nft.EtherType.Is(nft.Short(unix.ETH_P_ARP)...), nft.Network(6, 2).Is(0, 2))
	for _, answer := range []nft.Expr{arpReply, ipv6.isICMP(neighbourAdvertisement), ipv6.isICMP(routerAdvertisement)} {
		batch.AddRule(wireTable, chain, answer, nft.Copy(tap), nft.Accept())
	}
	batch.AddRule(wireTable, chain, nft.Forward(tap))
}
