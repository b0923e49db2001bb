package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/protocol"
)

// makeRoom grows the VM, as far as it can, to hold a member's memory limit beside
// those of the others. As on a host, the limits may add up to more than there is.
// The caller holds the lock.
func (s *Sandbox) makeRoom(ctx context.Context, id string, limit int64) error {
	if limit == 0 {
		return nil
	}
	// The first container may have a limit that is larger than the host.
	if id != s.ID && bundle.NeededMiB(limit) > s.Size.MemoryMiB+s.SpareMiB-s.AddedMiB {
		return fmt.Errorf("a memory limit of %d MiB does not fit the VM of container %s, which has %d MiB; set a lower one, or give that container a higher one",
			limit>>20, s.ID, s.Size.MemoryMiB)
	}
	if err := s.grow(ctx, bundle.NeededMiB(limit+s.othersMemory(id))); err != nil {
		return fmt.Errorf("add memory to the VM: %w", err)
	}
	return nil
}

func (s *Sandbox) othersMemory(id string) (total int64) {
	for _, other := range s.others(id) {
		// An update is saved as done only after it has let go of the sandbox's lock.
		total += memoryOf(*cmp.Or(other.WantedResources, &other.Resources))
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

// grow adds memory until the VM has mib, or as much as the host.
func (s *Sandbox) grow(ctx context.Context, mib int64) error {
	const step = protocol.MemoryStepMiB
	more := min((mib-s.Size.MemoryMiB+step-1)/step, (s.SpareMiB-s.AddedMiB)/step) * step
	if more <= 0 {
		return nil
	}
	driver, pid, err := s.findVMM()
	if err != nil {
		return err
	}
	if _, err := call(ctx, s, protocol.ExpectMemory, protocol.Empty{}); err != nil {
		return err
	}
	// The host's cgroup must have the room before the guest can touch it, and
	// keep it even if the rest fails, since an offer may still be taken up.
	s.OfferedMiB = max(s.OfferedMiB, more)
	if err := errors.Join(limitCgroup(s.cgroup()), s.Save()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	added := s.AddedMiB + s.OfferedMiB
	if err := driver.OfferMemory(ctx, pid, added); err != nil {
		return err
	}
	if _, err := call(ctx, s, protocol.AwaitMemory, added); err != nil {
		return err
	}
	s.Size.MemoryMiB, s.AddedMiB, s.OfferedMiB = s.Size.MemoryMiB+s.OfferedMiB, added, 0
	return s.Save()
}

func (s *Sandbox) origin() (origin checkpoint.Origin, err error) {
	err = json.Unmarshal(s.Origin, &origin)
	return origin, err
}

// findVMM finds the VMM by its user, which no other process has.
func (s *Sandbox) findVMM() (driver vmm.Driver, pid int, err error) {
	origin, originErr := s.origin()
	c, err := s.cgroup()
	if err := cmp.Or(originErr, err); err != nil {
		return nil, 0, err
	}
	pids, err := c.pids()
	i := slices.IndexFunc(pids, func(pid int) bool { return hostproc.RunsAs(pid, s.User+1) })
	if i < 0 {
		return nil, 0, cmp.Or(err, protocol.ErrNotRunning)
	}
	return drivers.For(origin.VMM, ""), pids[i], nil
}
