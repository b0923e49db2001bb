package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/cgroupfiles"
)

const (
	// standInMiB is the memory of an idle stand-in, with room for its buffers.
	standInMiB = 5
	// freeProcesses is how many processes the helpers' own allowance covers.
	freeProcesses = 16
)

// hostResources returns the limits of the host's cgroup, which holds the
// container's stand-ins and, if it owns the VM, the VMM and the helpers.
func (s *Sandbox) hostResources() (*specs.LinuxResources, error) {
	vm, own := s.entry.VM, s.entry.Resources
	if vm == nil {
		if own.CPU == nil {
			return nil, nil
		}
		// So that the host refuses CPUs that it does not have.
		return &specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: own.CPU.Cpus}}, nil
	}
	host := bundle.HostResources(*cmp.Or(vm.PodResources, &own), vm.Size, vm.OverheadMiB+vm.OfferedMiB+standInMiB*int64(vm.StandIns))
	if cgroups.IsCgroup2UnifiedMode() {
		return host, nil
	}
	return host, bundle.ForCgroupV1(host)
}

// guestResources returns the limits of the container's cgroup in the guest.
// With no cpuset of its own, it has the one that its stand-in inherited.
func (s *Sandbox) guestResources(size bundle.Size) (*specs.LinuxResources, error) {
	guest := bundle.GuestResources(s.entry.Resources)
	cpus, err := configs.ToCPUSet(cmp.Or(s.entry.Resources.CPU, &specs.LinuxCPU{}).Cpus)
	if err == nil && cpus == nil {
		cpus = new(unix.CPUSet)
		if unix.SchedGetaffinity(s.entry.StandIn.PID, cpus) != nil || cpus.Count() >= size.CPUs {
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

func (s *Sandbox) cgroup() (cgroups.Manager, *cgroups.Resources, error) {
	resources, err := s.hostResources()
	if err != nil {
		return nil, nil, err
	}
	config, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{
		CgroupName:       s.entry.ID,
		UseSystemdCgroup: s.entry.Cgroup.Systemd,
		Spec: &specs.Spec{
			Annotations: s.entry.Annotations,
			Linux:       &specs.Linux{CgroupsPath: s.entry.Cgroup.Path, Resources: resources},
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
func (s *Sandbox) Update(ctx context.Context, before, after specs.LinuxResources) error {
	vm, err := s.vm()
	if err != nil {
		return err
	}
	checked := after
	if vm.SpareMiB > 0 {
		checked.Memory = before.Memory
	}
	if err := vm.Size.CheckUpdate(before, checked); err != nil {
		return err
	}
	// A pod's limits were added up when its VM was sized.
	if vm.PodResources == nil && memoryOf(after) != memoryOf(before) {
		if err := s.makeRoom(ctx, memoryOf(after)); err != nil {
			return err
		}
	}
	s.entry.WantedResources = &after
	if err := s.entry.Save(); err != nil {
		return err
	}
	saved := cgroupfiles.Save(slices.Collect(maps.Values(s.entry.Cgroup.Dirs)), after.Unified)
	err = s.setLimits(ctx, vm.Size, after)
	if s.entry.WantedResources = nil; err == nil {
		return nil
	}
	if s.entry.Evicted() {
		return state.ErrDeleted
	}
	err = errors.Join(err, saved.Restore())
	undoErr := s.setLimits(ctx, vm.Size, before)
	if undoErr != nil {
		s.entry.WantedResources = &before
	}
	return errors.Join(err, undoErr, s.entry.Save())
}

func (s *Sandbox) setLimits(ctx context.Context, size bundle.Size, limits specs.LinuxResources) error {
	s.entry.Resources = limits
	if err := s.limitCgroup(); err != nil {
		return fmt.Errorf("set the host's cgroup: %w", err)
	}
	guest, err := s.guestResources(size)
	if err == nil {
		_, err = Call(ctx, s, protocol.Update, protocol.UpdateRequest{Container: s.ID(), Resources: guest})
	}
	return err
}

// limitCgroup brings the cgroup's limits in line with the record.
func (s *Sandbox) limitCgroup() error {
	if s.entry.Evicted() {
		return state.ErrDeleted // The cgroup may be another's by now.
	}
	cgroup, resources, err := s.cgroup()
	if err != nil {
		return err
	}
	return limit(cgroup, resources)
}

func limit(cgroup cgroups.Manager, resources *cgroups.Resources) error {
	// The bundle's device rules are for the workload, and hold in the guest.
	resources.SkipDevices, resources.SkipFreezeOnSet = true, true
	err := cgroup.Set(resources)
	if errors.Is(err, unix.EINVAL) && resources.CpuQuota > 0 && !cgroups.IsCgroup2UnifiedMode() {
		// cgroup v1 refuses a quota above an ancestor's, which the helpers' extra
		// CPU may bring about. Then that one binds, as it does in cgroup v2.
		resources.CpuQuota = -1
		return cgroup.Set(resources)
	}
	return err
}

// checkUnused refuses, in runc's words, a cgroup in which a VM would meet
// another's limits and end, or would never start.
func checkUnused(cgroup cgroups.Manager) error {
	if pids, err := pidsIn(cgroup); err != nil && cgroup.Exists() {
		return fmt.Errorf("read the host's cgroup: %w", err)
	} else if len(pids) > 0 {
		return fmt.Errorf("container's cgroup is not empty: %d process(es) found; choose another id or cgroupsPath", len(pids))
	}
	if freezer, err := cgroup.GetFreezerState(); err != nil {
		return fmt.Errorf("read the host's cgroup: %w", err)
	} else if freezer == cgroups.Frozen {
		return errors.New("container's cgroup unexpectedly frozen; thaw it, or choose another cgroupsPath")
	}
	return nil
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
	grow := func() error {
		s.entry.VM.StandIns = max(s.entry.VM.StandIns, min(len(pids), protocol.MaxProcesses))
		return s.limitCgroup()
	}
	if s.entry.Status == specs.StateCreating {
		return grow() // The creator holds the lock, and has yet to save the record.
	}
	return s.entry.Change(grow)
}

// PIDs returns the processes in the cgroup.
func (s *Sandbox) PIDs() ([]int, error) {
	cgroup, _, err := s.cgroup()
	if err != nil {
		return nil, err
	}
	return pidsIn(cgroup)
}

func pidsIn(cgroup cgroups.Manager) ([]int, error) {
	pids, err := cgroup.GetAllPids()
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil, nil
	}
	return pids, err
}

// removeCgroup also ends the stand-ins of execs, which may be stuck on output
// that nobody reads, and the helpers of sockets. Other users' processes are not
// csbx's, and are left alone.
func (s *Sandbox) removeCgroup() error {
	if s.entry.Cgroup.Dirs == nil {
		return nil
	}
	pids, err := s.PIDs()
	if err != nil {
		return err
	}
	for _, pid := range pids {
		process, err := hostproc.Identify(pid)
		if err == nil && s.entry.User != 0 && hostproc.RunsAs(pid, s.entry.User) {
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
