package bundle

import (
	"cmp"
	"maps"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Tighter returns limits, with each that [Exceeds] would name taken from bound.
func Tighter(limits, bound specs.LinuxResources) specs.LinuxResources {
	if Exceeds(specs.LinuxResources{Memory: limits.Memory}, specs.LinuxResources{Memory: bound.Memory}) != "" {
		limits.Memory = bound.Memory
	}
	if Exceeds(specs.LinuxResources{Pids: limits.Pids}, specs.LinuxResources{Pids: bound.Pids}) != "" {
		limits.Pids = bound.Pids
	}
	if Exceeds(specs.LinuxResources{CPU: limits.CPU}, specs.LinuxResources{CPU: bound.CPU}) != "" {
		// The cpuset and the real-time budget are this host's.
		cpu, most := *cmp.Or(limits.CPU, &specs.LinuxCPU{}), cmp.Or(bound.CPU, &specs.LinuxCPU{})
		if cpu.Burst = nil; Exceeds(specs.LinuxResources{CPU: &cpu}, specs.LinuxResources{CPU: most}) != "" {
			cpu.Quota, cpu.Period, cpu.Burst = most.Quota, most.Period, most.Burst
		}
		limits.CPU = &cpu
	}
	// No order is known for the guest's other files, so bound's stay as they are.
	if kept := unifiedFor(bound.Unified, false); len(kept) > 0 {
		all := map[string]string{}
		maps.Copy(all, limits.Unified)
		maps.Copy(all, kept)
		limits.Unified = all
	}
	return limits
}
