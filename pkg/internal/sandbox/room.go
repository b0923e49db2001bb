package sandbox

import (
	"cmp"
	"context"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// makeRoom fits the VM to a memory limit of this container's, beside those of
// the others. The caller holds this container's lock.
func (s *Sandbox) makeRoom(ctx context.Context, limit int64) error {
	fit := func(owner *Sandbox) error {
		others := othersMemory(s.entry.Root, owner.entry.ID, s.entry.ID)
		// Alone, a container may have a limit that is larger than the host.
		if err := checkRoom(owner.entry.VM, others, limit); err != nil && (others > 0 || owner != s) {
			return err
		}
		if err := owner.grow(ctx, bundle.NeededMiB(others+limit)); err != nil {
			return fmt.Errorf("add memory to the VM: %w", err)
		}
		return nil
	}
	if limit == 0 {
		return nil
	}
	if s.entry.VM != nil {
		return fit(s)
	}
	owner, err := s.entry.Root.Open(s.entry.VMOwner)
	if err != nil {
		return err
	}
	defer owner.Close()
	return owner.Change(func() error {
		if owner.VM == nil {
			return protocol.ErrNotRunning // Its id is another container's by now.
		}
		return fit(Of(owner, s.log))
	})
}

// othersMemory adds up the memory limits in a sandbox, but for one container's.
func othersMemory(root state.Root, owner, except string) (total int64) {
	for _, r := range living(root) {
		if cmp.Or(r.VMOwner, r.ID) == owner && r.ID != except {
			total += memoryOf(r.Resources)
		}
	}
	return total
}

// memoryOf returns the memory limit, or zero for none. No VM is as large as the
// most that it returns, and sums of that cannot overflow.
func memoryOf(resources specs.LinuxResources) int64 {
	if resources.Memory == nil || resources.Memory.Limit == nil {
		return 0
	}
	return min(max(*resources.Memory.Limit, 0), 1<<50)
}

// checkRoom refuses a memory limit that a VM cannot honour beside those of its
// other containers, however it grows: one would be killed below its own.
func checkRoom(vm *state.VM, others, wanted int64) error {
	most := vm.Size.MemoryMiB + vm.SpareMiB - vm.AddedMiB
	fits := func(mib int64) bool { return bundle.NeededMiB(others+mib<<20) <= most }
	wantedMiB := (wanted + 1<<20 - 1) >> 20
	if wanted == 0 || fits(wantedMiB) {
		return nil
	}
	left := max(most-others>>20, 0)
	for left > 0 && !fits(left) {
		left--
	}
	return fmt.Errorf("a memory limit of %d MiB does not fit the shared VM of at most %d MiB, which has room for %d MiB beside its other containers' limits; "+
		"set a lower limit, or start the first container with a higher one and then lower that with an update", wantedMiB, most, left)
}
