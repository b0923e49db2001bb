package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// joinOptions returns what the monitor cannot find out from within its confinement.
func (s *Sandbox) joinOptions(rootfs string) (options network.JoinOptions, err error) {
	options = network.JoinOptions{Resolvers: resolvers(rootfs, s.ResolvConf), Pod: s.Pod}
	if s.Egress.Accept.Host {
		options.HostAddresses, err = network.HostAddresses(fmt.Sprintf("/proc/%d/ns/net", s.Monitor.PID))
	}
	return options, err
}

// NarrowEgress puts a narrower list in force for all containers of the sandbox.
//
// It saves the list first, so that whenever this process dies, no clone gets more
// than the monitor allows. The monitor is told even of a list that is saved already.
func (m *Member) NarrowEgress(ctx context.Context, allow []string) error {
	if _, err := egress.Parse(allow); err != nil {
		return err
	}
	if !m.entry.StandIn.Alive() {
		return protocol.ErrNotRunning
	}
	return m.with(func(s *Sandbox) error {
		return s.locked(ctx, func() error {
			return s.withMonitor(ctx, func(conn *net.UnixConn) error {
				if err := s.Change(func() error { return narrowSaved(&s.Sandbox, allow) }); err != nil {
					return err
				}
				if err := monitor.Narrow(conn, s.Monitor.PID, s.Egress.Allow); err != nil {
					return fmt.Errorf("the egress list is saved, but may not be in force, so repeat the update: %w", err)
				}
				return nil
			})
		})
	})
}

// confirmEgress completes an update that was interrupted. A member is admitted by
// the saved list, and must not start under a wider one.
func (s *Sandbox) confirmEgress(ctx context.Context) error {
	if s.FirstEgress == nil {
		return nil
	}
	return s.locked(ctx, func() error {
		return s.withMonitor(ctx, func(conn *net.UnixConn) error { return monitor.Narrow(conn, s.Monitor.PID, s.Egress.Allow) })
	})
}

// narrowSaved changes the record. It refuses all that the monitor would, since a
// saved list is never widened again.
func narrowSaved(s *state.Sandbox, allow []string) (err error) {
	var current *egress.Policy
	if s.Egress.Filtered {
		if current, err = egress.Parse(s.Egress.Allow); err != nil {
			return err
		}
	}
	wanted, err := current.Narrow(allow)
	if err != nil {
		return err
	}
	// A list within one that needs no proxy needs none itself.
	if current == nil && wanted.NeedsProxy() {
		return egress.ErrNoProxy
	}
	s.FirstEgress = cmp.Or(s.FirstEgress, new(s.Egress))
	s.Egress.Filtered, s.Egress.Allow = true, wanted.Strings()
	return nil
}
