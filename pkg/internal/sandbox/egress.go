package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// NarrowEgress puts a narrower list in force for all containers of the sandbox.
//
// It saves the list first, so that whenever this process dies, no clone gets more
// than the monitor allows. The monitor is told even of a list that is saved already.
func (s *Sandbox) NarrowEgress(ctx context.Context, allow []string) error {
	if _, err := egress.Parse(allow); err != nil {
		return err
	}
	return s.changeOwner(func(owner *state.Entry) error {
		if err := narrowSaved(owner.VM, allow); err != nil {
			return err
		}
		if err := owner.Save(); err != nil {
			return err
		}
		if err := s.enforceSaved(ctx, owner); err != nil {
			return fmt.Errorf("the egress list is saved, but may not be in force, so repeat the update: %w", err)
		}
		return nil
	})
}

// confirmEgress completes an update that was interrupted. A member is admitted by
// the saved list, and must not start under a wider one.
func (s *Sandbox) confirmEgress(ctx context.Context) error {
	if vm, err := s.vm(); err != nil || vm.FirstEgress == nil {
		return err
	}
	return s.changeOwner(func(owner *state.Entry) error { return s.enforceSaved(ctx, owner) })
}

// changeOwner is [state.Entry.Change] for the container that has the VM.
func (s *Sandbox) changeOwner(action func(owner *state.Entry) error) (err error) {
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
		return action(owner)
	})
}

// narrowSaved changes the record. It refuses all that the monitor would, since a
// saved list is never widened again.
func narrowSaved(vm *state.VM, allow []string) (err error) {
	var current *egress.Policy
	if vm.Egress.Filtered {
		if current, err = egress.Parse(vm.Egress.Allow); err != nil {
			return err
		}
	}
	wanted, err := current.Narrow(allow)
	if err != nil {
		return err
	}
	// A list within one that needs no checker needs none itself.
	if current == nil && wanted.NeedsChecker() {
		return egress.ErrNoChecker
	}
	vm.FirstEgress = cmp.Or(vm.FirstEgress, new(vm.Egress))
	vm.Egress.Filtered, vm.Egress.Allow = true, wanted.Strings()
	return nil
}

func (s *Sandbox) enforceSaved(ctx context.Context, owner *state.Entry) error {
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
		return err
	}
	return monitor.Narrow(conn, owner.StandIn.PID, owner.VM.Egress.Allow)
}
