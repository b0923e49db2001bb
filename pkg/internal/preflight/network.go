package preflight

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// inNewNetwork runs f on a thread with a network namespace of its own. Both end with f.
func inNewNetwork(f func() error, remedy string) error {
	return thread.Dispose(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return failure.WithRemedy(fmt.Errorf("make a network namespace: %w", err), "run as the host's root")
		}
		if err := f(); err != nil {
			return failure.WithRemedy(err, remedy)
		}
		return nil
	})
}

// Tun makes the devices that a sandbox's network has.
func Tun() (string, error) {
	return "made a tap and a veth pair", inNewNetwork(network.TryLinks, "load the modules tun and veth")
}

// Nftables installs the rules of each kind of network that is, or is not, a pod's.
func Nftables(pod bool) (string, error) {
	var modules []string
	for _, use := range network.Uses {
		if use.Pod != pod {
			continue
		}
		remedy := fmt.Sprintf("for %s, use Linux 5.14 or later with the modules %s", use.Name, strings.Join(use.Modules, ", "))
		if err := inNewNetwork(use.Try, remedy); err != nil {
			return "", err
		}
		modules = slices.Concat(modules, use.Modules)
	}
	return "the kernel takes the rules that need " + strings.Join(modules, ", "), nil
}
