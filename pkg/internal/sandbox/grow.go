package sandbox

import (
	"context"
	"errors"
	"slices"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/protocol"
)

// grow adds memory to the VM that this container owns, until it has mib or
// as much as the host. The caller holds the container's lock.
func (s *Sandbox) grow(ctx context.Context, mib int64) error {
	const step = protocol.MemoryStepMiB
	vm := s.entry.VM
	more := min((mib-vm.Size.MemoryMiB+step-1)/step, (vm.SpareMiB-vm.AddedMiB)/step) * step
	if more <= 0 {
		return nil
	}
	pid, err := s.vmmPID()
	if err != nil {
		return err
	}
	if _, err := Call(ctx, s, protocol.ExpectMemory, protocol.Empty{}); err != nil {
		return err
	}
	// The host's cgroup must have the room before the guest can touch it, and
	// keep it even if the rest fails, since an offer may still be taken up.
	vm.OfferedMiB = max(vm.OfferedMiB, more)
	if err := errors.Join(s.limitCgroup(), s.entry.Save()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	added := vm.AddedMiB + vm.OfferedMiB
	if err := firecracker.OfferMemory(ctx, pid, added); err != nil {
		return err
	}
	if _, err := Call(ctx, s, protocol.AwaitMemory, added); err != nil {
		return err
	}
	vm.Size.MemoryMiB, vm.AddedMiB, vm.OfferedMiB = vm.Size.MemoryMiB+vm.OfferedMiB, added, 0
	return s.entry.Save()
}

// vmmPID finds the VMM by its user, which no other process has.
func (s *Sandbox) vmmPID() (int, error) {
	pids, err := s.PIDs()
	if err != nil {
		return 0, err
	}
	i := slices.IndexFunc(pids, func(pid int) bool { return hostproc.RunsAs(pid, s.entry.User+1) })
	if i < 0 {
		return 0, protocol.ErrNotRunning
	}
	return pids[i], nil
}
