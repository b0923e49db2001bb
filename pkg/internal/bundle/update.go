package bundle

import (
	"cmp"
	"maps"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Merge returns the limits after an update. As in runc, a field that is absent
// or zero stays as it was: Docker 20.10 sends zeros for all that is unset.
func Merge(old, update specs.LinuxResources) specs.LinuxResources {
	merged := old
	merged.Memory = mergePart(old.Memory, update.Memory, func(into *specs.LinuxMemory, from specs.LinuxMemory) {
		set(&into.Limit, from.Limit)
		set(&into.Reservation, from.Reservation)
		set(&into.Swap, from.Swap)
		set(&into.CheckBeforeUpdate, from.CheckBeforeUpdate)
		if from.Limit != nil && *from.Limit == -1 && (from.Swap == nil || *from.Swap == 0) {
			into.Swap = from.Limit // Swap counts memory too, so it cannot stay limited.
		}
	})
	merged.CPU = mergePart(old.CPU, update.CPU, func(into *specs.LinuxCPU, from specs.LinuxCPU) {
		set(&into.Shares, from.Shares)
		set(&into.Quota, from.Quota)
		set(&into.Period, from.Period)
		set(&into.RealtimeRuntime, from.RealtimeRuntime)
		set(&into.RealtimePeriod, from.RealtimePeriod)
		// For these two, zero is a value.
		into.Burst, into.Idle = cmp.Or(from.Burst, into.Burst), cmp.Or(from.Idle, into.Idle)
		into.Cpus, into.Mems = cmp.Or(from.Cpus, into.Cpus), cmp.Or(from.Mems, into.Mems)
	})
	merged.Pids = mergePart(old.Pids, update.Pids, func(into *specs.LinuxPids, from specs.LinuxPids) {
		set(&into.Limit, from.Limit)
	})
	merged.BlockIO = mergePart(old.BlockIO, update.BlockIO, func(into *specs.LinuxBlockIO, from specs.LinuxBlockIO) {
		set(&into.Weight, from.Weight)
		setList(&into.WeightDevice, from.WeightDevice)
		setList(&into.ThrottleReadBpsDevice, from.ThrottleReadBpsDevice)
		setList(&into.ThrottleWriteBpsDevice, from.ThrottleWriteBpsDevice)
		setList(&into.ThrottleReadIOPSDevice, from.ThrottleReadIOPSDevice)
		setList(&into.ThrottleWriteIOPSDevice, from.ThrottleWriteIOPSDevice)
	})
	merged.Unified = maps.Clone(old.Unified)
	// These files are written last, and would undo an update of their fields.
	if memory := update.Memory; memory != nil && memory.Swap != nil && *memory.Swap != 0 {
		delete(merged.Unified, swapFile)
	}
	if io := update.BlockIO; io != nil && io.Weight != nil && *io.Weight != 0 {
		delete(merged.Unified, ioWeightFile)
		delete(merged.Unified, bfqWeightFile)
	}
	if merged.Unified == nil {
		merged.Unified = update.Unified
	} else {
		maps.Copy(merged.Unified, update.Unified)
	}
	return merged
}

// mergePart applies an update to a copy of one section.
func mergePart[Part any](old, update *Part, apply func(into *Part, from Part)) *Part {
	if update == nil {
		return old
	}
	apply(own(&old), *update)
	return old
}

func set[Value comparable](field **Value, update *Value) {
	var zero Value
	if update != nil && *update != zero {
		*field = update
	}
}

func setList[Entry any](field *[]Entry, update []Entry) {
	if len(update) > 0 {
		*field = update
	}
}

// Exceeds names a limit that is looser than in ceiling, or returns "".
func Exceeds(limits, ceiling specs.LinuxResources) string {
	looser := func(limit, most float64) bool { return most > 0 && (limit <= 0 || limit > most) }
	pids := func(r specs.LinuxResources) float64 {
		if r.Pids == nil || r.Pids.Limit == nil {
			return 0
		}
		return float64(*r.Pids.Limit)
	}
	cpus := func(r specs.LinuxResources) float64 {
		if CPULimit(r) == 0 {
			return 0
		}
		return float64(*r.CPU.Quota) / float64(period(r.CPU))
	}
	burst := func(r specs.LinuxResources) uint64 {
		if r.CPU == nil || r.CPU.Burst == nil {
			return 0
		}
		return *r.CPU.Burst
	}
	// These give no more than the other limits allow. The guest has no swap.
	binding := func(r specs.LinuxResources) map[string]string {
		files := maps.Clone(r.Unified)
		for _, file := range []string{swapFile, "memory.high", "memory.min", "memory.oom.group", ioWeightFile, bfqWeightFile} {
			delete(files, file)
		}
		return files
	}
	switch {
	case looser(float64(MemoryLimit(limits)), float64(MemoryLimit(ceiling))):
		return "memory limit"
	case looser(pids(limits), pids(ceiling)):
		return "pids limit"
	case looser(cpus(limits), cpus(ceiling)), burst(limits) > burst(ceiling):
		return "CPU quota"
	case !maps.Equal(binding(limits), binding(ceiling)):
		return "unified cgroup settings"
	}
	return ""
}
