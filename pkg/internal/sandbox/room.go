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

// makeRoom grows the VM, as far as it can, to hold a memory limit of this
// container's beside those of the others. As on a host, the limits may add up to
// more than there is. The caller holds this container's lock.
func (s *Sandbox) makeRoom(ctx context.Context, limit int64) error {
	fit := func(owner *Sandbox) error {
		// An owner may have a limit that is larger than the host.
		if vm := owner.entry.VM; owner != s && bundle.NeededMiB(limit) > vm.Size.MemoryMiB+vm.SpareMiB-vm.AddedMiB {
			return fmt.Errorf("a memory limit of %d MiB does not fit the VM of container %s, which has %d MiB; set a lower one, or give that container a higher one",
				limit>>20, owner.entry.ID, vm.Size.MemoryMiB)
		}
		others := othersMemory(s.entry.Root, owner.entry.ID, s.entry.ID)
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
	if err := owner.LockContext(ctx); err != nil {
		return err
	}
	defer owner.Unlock()
	return owner.ChangeLocked(func() error {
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
