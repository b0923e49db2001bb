package bundle

import (
	"cmp"
	"fmt"
	"math/bits"

	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// guestBaseMiB and one part in guestShare of the limit go to the guest's kernel,
	// initramfs, agent and relay. The base covers baseCPUs, and each further one takes cpuMiB.
	guestBaseMiB = 120
	guestShare   = 24
	baseCPUs     = 8
	cpuMiB       = 2
	smallestMiB  = 256
	// reserveStepMiB is the unit of a VM's reserve.
	reserveStepMiB = 1 << 10
)

// Size is the size of a VM. Those of csbx 0.2.0 have only the first two fields.
type Size struct {
	// MemoryMiB is what the guest may use, and the host's limit follows from it. It grows up
	// to TotalMiB. The difference is the guest's reserve.
	MemoryMiB int64 `json:"memoryMiB"`
	CPUs      int   `json:"cpus"`
	TotalMiB  int64 `json:"totalMiB,omitempty"`
	// UnlimitedMiB is what the containers that have no limit share.
	UnlimitedMiB int64 `json:"unlimitedMiB,omitempty"`
	// FillsHost says that no VM could be larger, so that, as under runc, no limit is too large.
	FillsHost bool `json:"fillsHost,omitempty"`
}

// Capacity is what a host can give to one VM.
type Capacity struct {
	// DefaultMemory is what a guest starts with if there is no limit, and Memory is the most.
	DefaultMemory, Memory int64
	CPUs                  int
}

// SizeFor returns the VM in which a workload at its limit meets the guest's
// OOM killer. It gets every CPU, whatever the cpuset, since an update may widen that.
func SizeFor(resources specs.LinuxResources, host Capacity) (Size, error) {
	size := Size{MemoryMiB: host.DefaultMemory >> 20, CPUs: host.CPUs}
	resources, err := Fold(resources)
	if limit := MemoryLimit(resources); limit > 0 {
		size.MemoryMiB = max(smallestMiB, roundUp(size.NeededMiB(min(limit, host.Memory))))
	}
	return size, err
}

// NeededMiB returns the memory that a guest needs for a limit.
func (s Size) NeededMiB(limit int64) int64 {
	limitMiB := (limit-1)>>20 + 1
	return limitMiB + limitMiB/guestShare + guestBaseMiB + cpuMiB*int64(max(0, s.CPUs-baseCPUs))
}

// UsableMiB returns what a guest of this size has for its containers, as measured. It is
// more than [Size.NeededMiB] reckons with, which has to hold for every guest.
func UsableMiB(mib int64) int64 { return mib - mib/56 - 112 }

// UsableUnder returns what the containers can use of a limit on their whole sandbox.
func UsableUnder(limit, vmmMiB int64) int64 { return UsableMiB(limit>>20-vmmMiB-helpersMiB) << 20 }

// roundUp rounds to a power of two, or one and a half times one, so that few
// snapshots serve all limits. Memory that is never touched costs nothing.
func roundUp(mib int64) int64 {
	power := int64(1) << bits.Len64(uint64(mib-1))
	if between := power / 4 * 3; mib <= between {
		return between
	}
	return power
}

// stepsTo returns how many steps of a reserve take the guest to mib.
func (s Size) stepsTo(mib int64) int64 {
	return (max(0, mib-s.MemoryMiB) + reserveStepMiB - 1) / reserveStepMiB
}

// Reserve gives a new VM the reserve with which its guest can reach mib.
func (s *Size) Reserve(mib int64) { s.TotalMiB = s.MemoryMiB + s.stepsTo(mib)*reserveStepMiB }

// ReserveGiB returns what is left of the reserve.
func (s Size) ReserveGiB() int64 { return s.stepsTo(s.TotalMiB) }

// Grow lets the guest use as much of its reserve as its containers may come to need.
func (s *Size) Grow(wanted protocol.Memory) {
	for s.MemoryMiB < s.TotalMiB && (s.MemoryMiB < s.NeededMiB(wanted.Least) || UsableMiB(s.MemoryMiB) < wanted.Most>>20) {
		s.MemoryMiB += reserveStepMiB
	}
}

// Check refuses limits that a VM of this size cannot honour.
func (s Size) Check(resources specs.LinuxResources) error {
	return s.CheckUpdate(specs.LinuxResources{}, resources)
}

// CheckUpdate is Check for the limits that differ from before. A container may
// have been created with one that is larger than the host.
func (s Size) CheckUpdate(before, after specs.LinuxResources) error {
	const instead = "a VM cannot get more, so create a new container"
	total := cmp.Or(s.TotalMiB, s.MemoryMiB)
	if limit := MemoryLimit(after); limit != MemoryLimit(before) && limit > 0 && s.NeededMiB(limit) > total && !s.FillsHost {
		return fmt.Errorf("a memory limit of %d MiB does not fit this sandbox's VM, which can reach %d MiB; "+
			"set a lower one, or recreate the first container or the pod with a higher one", limit>>20, total)
	}
	if cpus := CPULimit(after); cpus != CPULimit(before) && cpus > s.CPUs {
		return fmt.Errorf("a quota of %d CPUs does not fit this container's VM of %d; %s", cpus, s.CPUs, instead)
	}
	// Within a quota that fits, further CPUs would add nothing.
	if quota := CPULimit(after); quota > 0 && quota <= s.CPUs {
		return nil
	}
	if set, err := configs.ToCPUSet(cpuset(after)); cpuset(after) != cpuset(before) && err == nil && set != nil && set.Count() > s.CPUs {
		return fmt.Errorf("a cpuset of %d CPUs does not fit this container's VM of %d; %s", set.Count(), s.CPUs, instead)
	}
	return nil
}
