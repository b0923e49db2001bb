package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/cgroupfiles"
)

// standInMiB is the memory of an idle stand-in, with room for its buffers.
const standInMiB = 5

func (s *Sandbox) size() bundle.Size { return bundle.Size(s.Size) }

// cgroup is the one that holds the VM, with the limits that follow from the record.
func (s *Sandbox) cgroup() (cgroup, error) {
	if s.Evicted() {
		return cgroup{}, state.ErrDeleted // The cgroup may be another's by now.
	}
	limits := bundle.HostResources(s.Resources, s.size(), s.OverheadMiB+standInMiB*int64(s.StandIns))
	if !cgroups.IsCgroup2UnifiedMode() {
		if err := bundle.ForCgroupV1(limits); err != nil {
			return cgroup{}, err
		}
	}
	return newCgroup(s.ID, s.Cgroup, s.Annotations, limits)
}

// limitCgroup takes the result of a cgroup method.
func limitCgroup(c cgroup, err error) error {
	if err != nil {
		return err
	}
	return c.limit()
}

// guestResources returns the limits of the container's cgroup in the guest.
// With no cpuset of its own, it has the one that its stand-in inherited.
func (m *Member) guestResources(size bundle.Size) (*specs.LinuxResources, error) {
	guest := bundle.GuestResources(m.entry.Resources)
	showCeiling(guest, size)
	cpus, err := configs.ToCPUSet(cmp.Or(m.entry.Resources.CPU, &specs.LinuxCPU{}).Cpus)
	if err == nil && cpus == nil {
		cpus = new(unix.CPUSet)
		if unix.SchedGetaffinity(m.entry.StandIn.PID, cpus) != nil || cpus.Count() >= size.CPUs {
			return guest, nil // If the stand-in is gone, the call to the guest says so.
		}
	}
	if err != nil {
		return nil, err
	}
	guest.CPU = cmp.Or(guest.CPU, &specs.LinuxCPU{})
	guest.CPU.Cpus = size.GuestCPUs(cpus)
	return guest, nil
}

// Update sets the container's limits on the host, in the guest and in its record. It
// refuses limits that the VM has no room for. The caller holds the container's lock.
func (m *Member) Update(ctx context.Context, before, after specs.LinuxResources) error {
	return m.change(ctx, func(s *Sandbox) error {
		if err := s.size().CheckUpdate(before, after); err != nil {
			return err
		}
		// The old limit holds until the new one is set, and again if that fails.
		if memoryOf(after) != memoryOf(before) {
			if err := s.makeRoom(ctx, m.entry.ID, memoryOf(before), memoryOf(after)); err != nil {
				return err
			}
		}
		return m.replaceLimits(ctx, s, before, after)
	})
}

// replaceLimits sets all of the new limits, or none.
func (m *Member) replaceLimits(ctx context.Context, s *Sandbox, before, after specs.LinuxResources) error {
	m.entry.WantedResources = &after
	if err := m.entry.Save(); err != nil {
		return err
	}
	saved := cgroupfiles.Save(slices.Collect(maps.Values(m.entry.Cgroup.Dirs)), after.Unified)
	err := m.setLimits(ctx, s, after)
	if m.entry.WantedResources = nil; err == nil {
		return nil
	}
	if m.entry.Evicted() {
		return state.ErrDeleted
	}
	err = errors.Join(err, saved.Restore())
	undoErr := m.setLimits(ctx, s, before)
	if undoErr != nil {
		m.entry.WantedResources = &before
	}
	return errors.Join(err, undoErr, m.entry.Save())
}

func (m *Member) setLimits(ctx context.Context, s *Sandbox, limits specs.LinuxResources) error {
	if m.entry.Resources = limits; m.isFirst() && !s.Pod {
		s.Resources = limits
	}
	if err := limitCgroup(m.limitedCgroup(s)); err != nil {
		return err
	}
	guest, err := m.guestResources(s.size())
	if err == nil {
		_, err = call(ctx, s, protocol.Update, protocol.UpdateRequest{Container: m.id(), Resources: guest})
	}
	return err
}

// limitedCgroup is the container's cgroup with all of its limits.
func (m *Member) limitedCgroup(s *Sandbox) (cgroup, error) {
	switch {
	case m.isFirst():
		return s.cgroup()
	case m.entry.Evicted():
		return cgroup{}, state.ErrDeleted
	}
	return m.cgroup()
}
