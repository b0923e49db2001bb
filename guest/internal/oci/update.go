package oci

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol/cgroupfiles"
)

// reclaimTries allows for a workload that refills the page cache meanwhile, and
// for a signal, at which the kernel stops reclaiming.
const reclaimTries = 5

// Update sets the limits, or leaves them all as they were. The device rules stay as they are.
func (c *Container) Update(resources *specs.LinuxResources) error {
	dropAbsentPageSizes(resources)
	spec := &specs.Spec{Linux: &specs.Linux{Resources: resources}}
	converted, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{Spec: spec}, nil)
	if err != nil {
		return err
	}
	converted.SkipDevices = true
	saved := cgroupfiles.Save([]string{string(c.Cgroup())}, converted.Unified)
	if converted.Memory > 0 {
		err = lowerMemory(c.Cgroup(), uint64(converted.Memory))
	}
	if err == nil {
		err = c.cgroup.Set(converted.Resources)
	}
	if err != nil {
		return errors.Join(err, saved.Restore())
	}
	return nil
}

// lowerMemory sets a memory limit only once the cgroup is within it, as cgroup v1
// does. Writing memory.max alone would kill processes until it is. Writing
// memory.high reclaims as much, and kills none.
func lowerMemory(dir cgroup.Dir, limit uint64) error {
	if old, err := fscommon.GetCgroupParamUint(string(dir), "memory.max"); err != nil || old <= limit {
		return err
	}
	high, err := cgroups.ReadFile(string(dir), "memory.high")
	if err != nil {
		return err
	}
	var usage uint64
	for range reclaimTries {
		// A limit that is hopeless must not cost the container its cache.
		if unreclaimable(dir) <= limit {
			if err := dir.Write("memory.high", strconv.FormatUint(limit, 10)); err != nil {
				return err
			}
		}
		if usage, err = fscommon.GetCgroupParamUint(string(dir), "memory.current"); err != nil {
			return err
		}
		if usage <= limit {
			return errors.Join(dir.Write("memory.max", strconv.FormatUint(limit, 10)), dir.Write("memory.high", high))
		}
	}
	return fmt.Errorf("unable to set memory limit to %d (current usage: %d); set a higher limit, or free memory in the container first", limit, usage)
}

// unreclaimable returns the memory that only swap could free, and a guest has none.
func unreclaimable(dir cgroup.Dir) (total uint64) {
	for _, list := range []string{"active_anon", "inactive_anon", "unevictable"} {
		total += uint64(dir.Value("memory.stat", list)) // Without it, reclaiming is tried.
	}
	return total
}
