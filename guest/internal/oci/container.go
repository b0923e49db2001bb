// Package oci runs OCI specs in the guest. It is the only user of
// libcontainer there, whose API changes between releases.
package oci

import (
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/opencontainers/cgroups"
	_ "github.com/opencontainers/cgroups/devices" // Enforces device rules.
	"github.com/opencontainers/cgroups/fs2"
	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter" // Enters namespaces before Go starts.
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/memlimit"
)

const stateRoot = "/run/libcontainer"

// Init never returns in a process that libcontainer started to enter a
// container. It must be called from an init function of package main, where
// the main thread is still the running one.
func Init() {
	if len(os.Args) > 1 && os.Args[1] == "init" {
		libcontainer.Init()
	}
	// libcontainer passes this on. Fewer threads start sooner, and fit under
	// a small pids limit.
	_ = os.Setenv("GOMAXPROCS", "1")
}

// Container is a container in the guest.
type Container struct {
	inner *libcontainer.Container
	// cgroup is reached apart from inner, whose lock is held for as long as
	// an exec waits for a paused container.
	cgroup *fs2.Manager
	// started is nil until Start.
	started atomic.Pointer[time.Time]
}

// New checks the spec and prepares a container for its first process.
func New(id string, spec *specs.Spec, noNewKeyring bool) (*Container, error) {
	spec.Linux.CgroupsPath = memlimit.Cgroup.Join(id).Name()
	dropAbsentPageSizes(spec.Linux.Resources)
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{
		CgroupName:   id,
		NoNewKeyring: noNewKeyring,
		Spec:         spec,
	})
	if err != nil {
		return nil, err
	}
	if config.OomScoreAdj == nil {
		// Or the workload would inherit the agent's immunity.
		config.OomScoreAdj = new(0)
	}
	c := &Container{}
	c.cgroup, err = fs2.NewManager(&cgroups.Cgroup{Resources: &cgroups.Resources{}}, fs2.UnifiedMountpoint+config.Cgroups.Path)
	if err != nil {
		return nil, err
	}
	c.inner, err = libcontainer.Create(stateRoot, id, config)
	return c, err
}

// dropAbsentPageSizes removes limits on huge pages of sizes that the guest
// does not have. Kubernetes sends one for each size that the host has.
func dropAbsentPageSizes(resources *specs.LinuxResources) {
	if resources != nil {
		resources.HugepageLimits = slices.DeleteFunc(resources.HugepageLimits, func(limit specs.LinuxHugepageLimit) bool {
			return !slices.Contains(cgroups.HugePageSizes(), limit.Pagesize)
		})
	}
}

// Cgroup returns the container's.
func (c *Container) Cgroup() cgroup.Dir { return cgroup.Dir(c.cgroup.Path("")) }

// RootOwner returns the ids that the container's root has in the guest.
func (c *Container) RootOwner() (uid, gid int, err error) {
	config := c.inner.Config()
	uid, uidErr := config.HostRootUID()
	gid, gidErr := config.HostRootGID()
	return uid, gid, errors.Join(uidErr, gidErr)
}

// Start lets the first process run its program.
func (c *Container) Start() error {
	err := c.inner.Exec()
	c.started.Store(new(time.Now()))
	return err
}

// Pause freezes every process.
func (c *Container) Pause() error { return c.cgroup.Freeze(cgroups.Frozen) }

// Resume thaws every process.
func (c *Container) Resume() error { return c.cgroup.Freeze(cgroups.Thawed) }

// SignalAll signals every process.
func (c *Container) SignalAll(signal unix.Signal) error {
	if signal == unix.SIGKILL {
		return c.Cgroup().Kill()
	}
	pids, err := c.cgroup.GetAllPids()
	for _, pid := range pids {
		// A process may have exited since it was listed.
		_ = unix.Kill(pid, signal)
	}
	return err
}

// Stats reads the container's cgroup.
func (c *Container) Stats() (*cgroups.Stats, error) { return c.cgroup.GetStats() }

// Destroy removes the cgroup and state of a container whose processes are gone.
func (c *Container) Destroy() error { return c.inner.Destroy() }
