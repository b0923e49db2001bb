package sandbox

import (
	"context"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// NarrowEgress puts a narrower list in force for all containers of the sandbox,
// and saves it with the VM. The monitor refuses one that is wider.
func (s *Sandbox) NarrowEgress(ctx context.Context, allow []string) error {
	wanted, err := egress.Parse(allow)
	if err != nil {
		return err
	}
	owner := s.entry
	if owner.VMOwner != "" {
		if owner, err = owner.Root.Open(owner.VMOwner); err != nil {
			return protocol.ErrNotRunning
		}
		defer owner.Close()
	}
	return owner.Change(func() error {
		if s.entry.CurrentStatus() == specs.StateStopped || owner.CurrentStatus() == specs.StateStopped {
			return protocol.ErrNotRunning
		}
		vm := owner.VM
		if err := vm.Features.Require(protocol.FeatureNarrowing); err != nil {
			return err
		}
		conn, err := s.dial(ctx, state.MonitorSocket)
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
			return err
		}
		if err := monitor.Narrow(conn, owner.StandIn.PID, wanted.Strings()); err != nil {
			return err
		}
		if vm.FirstEgress == nil {
			vm.FirstEgress = new(vm.Egress)
		}
		vm.Egress.Filtered, vm.Egress.Allow = true, wanted.Strings()
		return nil
	})
}
