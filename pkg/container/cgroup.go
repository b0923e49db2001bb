package container

import (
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

// hostCgroup is the cgroup on the host that holds a container's stand-ins
// and, if it has a VM, the VMM and the helpers.
type hostCgroup struct {
	Path    string `json:"path"`
	Systemd bool   `json:"systemd,omitempty"`
	// Dirs fixes the folders, since a relative Path depends on who asks.
	Dirs map[string]string `json:"dirs"`
}

const (
	// standInMiB is the memory of an idle stand-in, with room for its buffers.
	standInMiB = 5
	// freeProcesses is how many processes the helpers' own allowance covers.
	freeProcesses = 16
)

func (vm *vmRecord) overheadMiB() int64 { return vm.OverheadMiB + standInMiB*int64(vm.StandIns) }

// hostResources returns the limits of the host's cgroup.
func (r *record) hostResources() *specs.LinuxResources {
	switch {
	case r.VM == nil:
		return nil
	case r.VM.PodResources != nil:
		return bundle.HostResources(*r.VM.PodResources, r.VM.Size, r.VM.overheadMiB())
	default:
		return bundle.HostResources(r.Resources, r.VM.Size, r.VM.overheadMiB())
	}
}

func (c *Container) cgroup() (cgroups.Manager, *cgroups.Resources, error) {
	config, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{
		CgroupName:       c.record.ID,
		UseSystemdCgroup: c.record.Cgroup.Systemd,
		Spec: &specs.Spec{
			Annotations: c.record.Annotations,
			Linux:       &specs.Linux{CgroupsPath: c.record.Cgroup.Path, Resources: c.record.hostResources()},
		},
	}, nil)
	if err != nil {
		return nil, nil, err
	}
	cgroup, err := manager.NewWithPaths(config, c.record.Cgroup.Dirs)
	return cgroup, config.Resources, err
}

// limitCgroup brings the cgroup's limits in line with the record.
func (c *Container) limitCgroup() error {
	cgroup, resources, err := c.cgroup()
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
func (c *Container) enterCgroup(pid int) error {
	cgroup, resources, err := c.cgroup()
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

// growCgroup makes room for the stand-ins of execs. They share the VMM's
// cgroup, so many of them would otherwise turn the host's OOM killer on it.
func (c *Container) growCgroup() error {
	if c.record.VM == nil {
		return nil
	}
	pids, err := c.PIDs()
	if err != nil || len(pids) <= freeProcesses+c.record.VM.StandIns {
		return err
	}
	return c.change(func() error {
		c.record.VM.StandIns = max(c.record.VM.StandIns, min(len(pids), protocol.MaxProcesses))
		return c.limitCgroup()
	})
}

// PIDs returns the container's processes on the host: its stand-ins, VMM and
// helpers. A pid of the guest would mean nothing here.
func (c *Container) PIDs() ([]int, error) {
	cgroup, _, err := c.cgroup()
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
func (c *Container) removeCgroup() error {
	if c.record.Cgroup.Dirs == nil {
		return nil
	}
	pids, err := c.PIDs()
	if err != nil {
		return err
	}
	for _, pid := range pids {
		var owner unix.Stat_t
		process, err := hostproc.Identify(pid)
		if err == nil && unix.Stat(fmt.Sprintf("/proc/%d", pid), &owner) == nil && c.record.User != 0 && int(owner.Uid) == c.record.User {
			if err := process.Kill(); err != nil {
				return err
			}
		}
	}
	cgroup, _, err := c.cgroup()
	if err != nil {
		return err
	}
	return cgroup.Destroy()
}
