package profile

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/tomlfile"
)

const (
	// minPids leaves room for the launcher, which is one task, and the command.
	minPids = 2
	// defaultPeriod is the kernel's period for cpu.max, in microseconds.
	defaultPeriod = 100_000
)

// narrowResources sets each cgroup limit to the stricter of the bundle's and
// the profile's.
func (l limits) narrowResources(r *specs.LinuxResources) error {
	r.Memory = cmp.Or(r.Memory, &specs.LinuxMemory{})
	r.CPU = cmp.Or(r.CPU, &specs.LinuxCPU{})
	r.Pids = cmp.Or(r.Pids, &specs.LinuxPids{})
	if err := foldUnified(r); err != nil {
		return err
	}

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
func stricter(bundle *int64, profile int64) *int64 {
	if bundle != nil && *bundle > 0 {
		profile = min(profile, *bundle)
	}
	return &profile
}

// foldUnified moves into their own fields the cgroup files that the profile
// sets too. Left under unified they would be written last, and win.
func foldUnified(r *specs.LinuxResources) error {
	for name, limit := range map[string]**int64{"memory.max": &r.Memory.Limit, "pids.max": &r.Pids.Limit, "cpu.max": &r.CPU.Quota} {
		text, set := r.Unified[name]
		if !set {
			continue
		}
		first, second, hasPeriod := strings.Cut(strings.TrimSpace(text), " ")
		value := tomlfile.Size(-1)
		var err error
		if first != "max" {
			err = value.UnmarshalText([]byte(first))
		}
		if err == nil && hasPeriod && name == "cpu.max" {
			r.CPU.Period = new(uint64)
			*r.CPU.Period, err = strconv.ParseUint(second, 10, 32)
		}
		if err != nil {
			return fmt.Errorf("linux.resources.unified has the malformed %s %.64q", name, text)
		}
		*limit = new(int64(value))
	}
	for _, name := range []string{"memory.max", "memory.swap.max", "pids.max", "cpu.max", "cpu.max.burst"} {
		delete(r.Unified, name)
	}
	return nil
}
