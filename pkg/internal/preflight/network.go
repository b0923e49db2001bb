package preflight

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/network/nft"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// inNewNetwork runs f on a thread with a network namespace of its own. Both end with f.
func inNewNetwork(f func() error) error {
	return thread.Dispose(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w; run as the host's root", err)
		}
		return f()
	})
}

// Tun makes the devices that a sandbox's network has.
func Tun() (string, error) {
	return "made a tap and a veth pair", inNewNetwork(network.TryLinks)
}

// Nftables installs rules of the kinds that a sandbox's network has.
func Nftables() (string, error) {
	const chain, loopbackIndex = "check", 1
	wire, stack := nft.Table{Family: nft.Netdev, Name: "csbx"}, nft.Table{Family: nft.Inet, Name: "csbx"}
	batch := &nft.Batch{}
	batch.AddTable(wire)
	batch.AddHook(wire, chain, nft.Hook{Number: unix.NF_NETDEV_INGRESS, Device: "lo"})
	batch.AddRule(wire, chain, nft.Limit(1), nft.Log(1))
	batch.AddRule(wire, chain, nft.Copy(loopbackIndex), nft.Forward(loopbackIndex))
	batch.AddTable(stack)
	batch.AddHook(stack, chain, nft.Hook{Number: nft.InetIngress, Device: "lo"})
	return "the netdev and inet families take csbx's rules", inNewNetwork(func() error {
		conn, err := nft.Dial()
		if err == nil {
			err = errors.Join(conn.Commit(batch), conn.Close())
		}
		if err != nil {
			return fmt.Errorf("the kernel refuses csbx's rules (%w); use Linux 5.14 or later, with the modules "+
				"nf_tables, nft_fwd_netdev, nft_dup_netdev, nft_limit and nft_log", err)
		}
		return nil
	})
}
