package sandbox

import (
	"errors"
	"fmt"
	"os"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
)

// cgroup holds a container's stand-ins on the host, and for a sandbox's first
// container the VMM and the helpers too.
type cgroup struct {
	cgroups.Manager
	limits *cgroups.Resources
}

// newCgroup makes nothing. Only enter and limit need limits.
func newCgroup(id string, saved state.Cgroup, annotations map[string]string, limits *specs.LinuxResources) (cgroup, error) {
	config, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{
		CgroupName: id, UseSystemdCgroup: saved.Systemd,
		Spec: &specs.Spec{Annotations: annotations, Linux: &specs.Linux{CgroupsPath: saved.Path, Resources: limits}},
	}, nil)
	if err != nil {
		return cgroup{}, err
	}
	made, err := manager.NewWithPaths(config, saved.Dirs)
	return cgroup{made, config.Resources}, err
}

// cgroup has only the container's cpuset, so that the host refuses CPUs that it does not have.
func (m *Member) cgroup() (cgroup, error) {
	var limits *specs.LinuxResources
	if cpu := m.entry.Resources.CPU; cpu != nil {
		limits = &specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: cpu.Cpus}}
	}
	return newCgroup(m.entry.ID, m.entry.Cgroup, m.entry.Annotations, limits)
}

// PIDs returns the container's processes on the host.
func (m *Member) PIDs() ([]int, error) {
	c, err := m.cgroup()
	if err != nil {
		return nil, err
	}
	return c.pids()
}

func (c cgroup) pids() ([]int, error) {
	pids, err := c.GetAllPids()
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil, nil
	}
	return pids, err
}

// checkUnused refuses, in runc's words, a cgroup in which a VM would meet
// another's limits and end, or would never start.
func (c cgroup) checkUnused() error {
	if pids, err := c.pids(); err != nil && c.Exists() {
		return fmt.Errorf("read the host's cgroup: %w", err)
	} else if len(pids) > 0 {
		return fmt.Errorf("container's cgroup is not empty: %d process(es) found; stop the container that has it, or choose another cgroupsPath", len(pids))
	}
	if freezer, err := c.GetFreezerState(); err != nil {
		return fmt.Errorf("read the host's cgroup: %w", err)
	} else if freezer == cgroups.Frozen {
		return errors.New("container's cgroup unexpectedly frozen; thaw it, or choose another cgroupsPath")
	}
	return nil
}

// enter makes the cgroup, with the first stand-in in it.
func (c cgroup) enter(pid int) error {
	if err := c.Apply(pid); err != nil {
		return fmt.Errorf("set up the host's cgroup: %w", err)
	}
	return c.limit()
}

func (c cgroup) limit() error {
	// The bundle's device rules are for the workload, and hold in the guest.
	c.limits.SkipDevices, c.limits.SkipFreezeOnSet = true, true
	err := c.Set(c.limits)
	if errors.Is(err, os.ErrNotExist) && c.limits.MemorySwap != 0 {
		// This kernel has no swap, or keeps no account of it.
		c.limits.MemorySwap = 0
		err = c.Set(c.limits)
	}
	if errors.Is(err, unix.EINVAL) && c.limits.CpuQuota > 0 && !cgroups.IsCgroup2UnifiedMode() {
		// cgroup v1 refuses a quota above an ancestor's, which the helpers' extra
		// CPU may bring about. Then that one binds, as it does in cgroup v2.
		c.limits.CpuQuota = -1
		err = c.Set(c.limits)
	}
	if err != nil {
		return fmt.Errorf("set the host's cgroup: %w", err)
	}
	return nil
}

// remove also ends the stand-ins of execs, which may be stuck on output that nobody
// reads, and the helpers of sockets. Other users' processes are not csbx's, and are
// left alone.
func (c cgroup) remove(user int) error {
	pids, err := c.pids()
	if err != nil {
		return err
	}
	for _, pid := range pids {
		if process, err := hostproc.Identify(pid); err == nil && user != 0 && hostproc.RunsAs(pid, user) {
			if err := process.Kill(); err != nil {
				return err
			}
		}
	}
	return c.Destroy()
}
