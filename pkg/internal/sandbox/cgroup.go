package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// standInMiB is the memory of an idle stand-in, with room for its buffers.
	standInMiB = 5
	// freeProcesses is how many processes the helpers' own allowance covers.
	freeProcesses = 16
)

// hostResources returns the limits of the host's cgroup, which holds the
// container's stand-ins and, if it owns the VM, the VMM and the helpers.
func (s *Sandbox) hostResources() *specs.LinuxResources {
	vm := s.entry.VM
	if vm == nil {
		return nil
	}
	return bundle.HostResources(*cmp.Or(vm.PodResources, &s.entry.Resources), vm.Size, vm.OverheadMiB+standInMiB*int64(vm.StandIns))
}

func (s *Sandbox) cgroup() (cgroups.Manager, *cgroups.Resources, error) {
	config, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{
		CgroupName:       s.entry.ID,
		UseSystemdCgroup: s.entry.Cgroup.Systemd,
		Spec: &specs.Spec{
			Annotations: s.entry.Annotations,
			Linux:       &specs.Linux{CgroupsPath: s.entry.Cgroup.Path, Resources: s.hostResources()},
		},
	}, nil)
	if err != nil {
		return nil, nil, err
	}
	cgroup, err := manager.NewWithPaths(config, s.entry.Cgroup.Dirs)
	return cgroup, config.Resources, err
}

// Update sets the container's limits on the host and in the guest, and in its
// record. It refuses limits that the VM has no room for.
func (s *Sandbox) Update(ctx context.Context, after specs.LinuxResources) error {
	before := s.entry.Resources
	vm, err := s.vm()
	if err != nil {
		return err
	}
	if err := vm.Size.CheckUpdate(before, after); err != nil {
		return err
	}
	if err := s.setLimits(ctx, after); err != nil {
		return errors.Join(err, s.setLimits(ctx, before))
	}
	return nil
}

func (s *Sandbox) setLimits(ctx context.Context, limits specs.LinuxResources) error {
	s.entry.Resources = limits
	if err := s.limitCgroup(); err != nil {
		return fmt.Errorf("set the host's cgroup: %w", err)
	}
	_, err := Call(ctx, s, protocol.Update, protocol.UpdateRequest{Container: s.ID(), Resources: bundle.GuestResources(limits)})
	return err
}

// limitCgroup brings the cgroup's limits in line with the record.
func (s *Sandbox) limitCgroup() error {
	cgroup, resources, err := s.cgroup()
	if err != nil {
		return err
	}
	return limit(cgroup, resources)
}

func limit(cgroup cgroups.Manager, resources *cgroups.Resources) error {
	// The bundle's device rules are for the workload, and hold in the guest.
	resources.SkipDevices, resources.SkipFreezeOnSet = true, true
	return cgroup.Set(resources)
}

// enterCgroup makes the cgroup, with the first stand-in in it.
func (s *Sandbox) enterCgroup(pid int) error {
	cgroup, resources, err := s.cgroup()
	if err == nil {
		err = cgroup.Apply(pid)
	}
	if err == nil {
		err = limit(cgroup, resources)
	}
	if err != nil {
		return fmt.Errorf("set up the host's cgroup: %w", err)
	}
	return nil
}

// joinCgroup puts a further stand-in in the cgroup.
func (s *Sandbox) joinCgroup(pid int) error {
	cgroup, _, err := s.cgroup()
	if err == nil {
		err = cgroup.AddPid("", pid)
	}
	if err == nil {
		err = s.growCgroup()
	}
	if err != nil {
		return fmt.Errorf("join the host's cgroup: %w", err)
	}
	return nil
}

// growCgroup makes room for the stand-ins of execs. They share the VMM's
// cgroup, so many of them would otherwise turn the host's OOM killer on it.
func (s *Sandbox) growCgroup() error {
	if s.entry.VM == nil {
		return nil
	}
	pids, err := s.PIDs()
	if err != nil || len(pids) <= freeProcesses+s.entry.VM.StandIns {
		return err
	}
	return s.entry.Change(func() error {
		s.entry.VM.StandIns = max(s.entry.VM.StandIns, min(len(pids), protocol.MaxProcesses))
		return s.limitCgroup()
	})
}

// PIDs returns the processes in the cgroup.
func (s *Sandbox) PIDs() ([]int, error) {
	cgroup, _, err := s.cgroup()
	if err != nil {
		return nil, err
	}
	pids, err := cgroup.GetAllPids()
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil, nil
	}
	return pids, err
}

// removeCgroup also ends the stand-ins of execs, which may be stuck on output
// that nobody reads. Other users' processes are not csbx's, and are left alone.
func (s *Sandbox) removeCgroup() error {
	if s.entry.Cgroup.Dirs == nil {
		return nil
	}
	pids, err := s.PIDs()
	if err != nil {
		return err
	}
	for _, pid := range pids {
		var owner unix.Stat_t
		process, err := hostproc.Identify(pid)
		if err == nil && unix.Stat(fmt.Sprintf("/proc/%d", pid), &owner) == nil && s.entry.User != 0 && int(owner.Uid) == s.entry.User {
			if err := process.Kill(); err != nil {
				return err
			}
		}
	}
	cgroup, _, err := s.cgroup()
	if err != nil {
		return err
	}
	return cgroup.Destroy()
}
