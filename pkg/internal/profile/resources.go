package profile

import (
	"cmp"
	"errors"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
)

const (
	// minPids leaves room for the launcher, which is one task, and the command.
	minPids = 2
	// defaultPeriod is the kernel's period for cpu.max, in microseconds.
	defaultPeriod = 100_000
)

// narrowResources sets each cgroup limit to the stricter of the bundle's and
// the profile's.
func (l limits) narrowResources(r *specs.LinuxResources) (err error) {
	// Left under unified, a limit would be written last, and win.
	if *r, err = bundle.Fold(*r); err != nil {
		return err
	}
	delete(r.Unified, "memory.swap.max")
	r.Memory = cmp.Or(r.Memory, &specs.LinuxMemory{})
	r.CPU = cmp.Or(r.CPU, &specs.LinuxCPU{})
	r.Pids = cmp.Or(r.Pids, &specs.LinuxPids{})

	// OCI's swap is memory and swap together.
	r.Memory.Limit = stricter(r.Memory.Limit, l.memory)
	r.Memory.Swap = new(*r.Memory.Limit)
	r.Memory.DisableOOMKiller = nil
	if r.Memory.Reservation != nil {
		r.Memory.Reservation = new(min(*r.Memory.Reservation, *r.Memory.Limit))
	}

	if r.CPU.Period == nil || *r.CPU.Period == 0 {
		r.CPU.Period = new(uint64(defaultPeriod))
	}
	r.CPU.Quota = stricter(r.CPU.Quota, max(1, int64(l.cpus*float64(*r.CPU.Period))))
	r.CPU.Burst, r.CPU.RealtimeRuntime, r.CPU.RealtimePeriod = nil, nil, nil

	r.Pids.Limit = stricter(r.Pids.Limit, l.pids)
	if *r.Pids.Limit < minPids {
		return errors.New("a pids limit of 1 leaves no room for the command beside its init; allow at least 2")
	}
	return nil
}

// stricter returns the lesser limit. In a bundle, zero and below mean none.
func stricter(own *int64, profile int64) *int64 {
	if own != nil && *own > 0 {
		profile = min(profile, *own)
	}
	return &profile
}
