package bundle

import (
	"fmt"
	"maps"
	"math/bits"
	"strconv"
	"strings"

	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const (
	// guestBaseMiB and one part in guestShare of the limit go to the guest's
	// kernel, initramfs, agent and relay.
	guestBaseMiB = 120
	guestShare   = 24
	smallestMiB  = 256
	// helpersMiB is for the monitor, the file server and the stand-ins.
	helpersMiB = 160
	// hostPids is for the threads of all helpers.
	hostPids      = 4096
	defaultPeriod = 100_000
)

// Size is the size of a VM.
type Size struct {
	MemoryMiB int64 `json:"memoryMiB"`
	CPUs      int   `json:"cpus"`
}

// Capacity is what a host can give to one VM.
type Capacity struct {
	// DefaultMemory is for a container without a limit, and Memory is the most.
	DefaultMemory, Memory int64
	CPUs                  int
}

// SizeFor returns the VM in which a workload at its limit meets the guest's
// OOM killer. It gets every CPU, whatever the cpuset, since an update may widen that.
func SizeFor(resources specs.LinuxResources, host Capacity) (Size, error) {
	size := Size{MemoryMiB: host.DefaultMemory >> 20, CPUs: host.CPUs}
	resources, err := Fold(resources)
	if limit := memoryLimit(resources); limit > 0 {
		size.MemoryMiB = max(smallestMiB, roundUp(NeededMiB(min(limit, host.Memory))))
	}
	return size, err
}

// GuestCPUs returns as many of the VM's CPUs as there are in a set of the
// host's, or all. They have the same numbers, where the VM has those.
func (s Size) GuestCPUs(host *unix.CPUSet) string {
	var guest unix.CPUSet
	for cpu, left := 0, min(host.Count(), s.CPUs); left > 0; cpu++ {
		if host.IsSet(cpu) {
			// Sets that are apart on the host stay so, as far as they can.
			free := cpu % s.CPUs
			for guest.IsSet(free) {
				free = (free + 1) % s.CPUs
			}
			guest.Set(free)
			left--
		}
	}
	var list []string
	for cpu := range s.CPUs {
		if guest.IsSet(cpu) {
			list = append(list, strconv.Itoa(cpu))
		}
	}
	return strings.Join(list, ",")
}

// NeededMiB returns the smallest VM for a memory limit.
func NeededMiB(limit int64) int64 {
	limitMiB := (limit-1)>>20 + 1
	return limitMiB + limitMiB/guestShare + guestBaseMiB
}

// roundUp rounds to a power of two, or one and a half times one, so that few
// snapshots serve all limits. Memory that is never touched costs nothing.
func roundUp(mib int64) int64 {
	power := int64(1) << bits.Len64(uint64(mib-1))
	if between := power / 4 * 3; mib <= between {
		return between
	}
	return power
}

// Check refuses limits that a VM of this size cannot honour.
func (s Size) Check(resources specs.LinuxResources) error {
	return s.CheckUpdate(specs.LinuxResources{}, resources)
}

// CheckUpdate is Check for the limits that differ from before. A container may
// have been created with one that is larger than the host.
func (s Size) CheckUpdate(before, after specs.LinuxResources) error {
	const instead = "a VM cannot get more, so create the container anew"
	if limit := memoryLimit(after); limit != memoryLimit(before) && limit > 0 && NeededMiB(limit) > s.MemoryMiB {
		return fmt.Errorf("a memory limit of %d MiB does not fit this container's VM of %d MiB, "+
			"which cannot grow: that takes Firecracker, and no profile or pod; create the container anew", limit>>20, s.MemoryMiB)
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

func memoryLimit(resources specs.LinuxResources) int64 {
	if resources.Memory == nil || resources.Memory.Limit == nil {
		return 0
	}
	return *resources.Memory.Limit
}

func cpuset(resources specs.LinuxResources) string {
	if resources.CPU == nil {
		return ""
	}
	return resources.CPU.Cpus
}

// CPULimit returns the CPU quota in whole CPUs, or zero for none.
func CPULimit(resources specs.LinuxResources) int {
	cpu := resources.CPU
	if cpu == nil || cpu.Quota == nil || *cpu.Quota <= 0 {
		return 0
	}
	return int((*cpu.Quota-1)/period(cpu) + 1)
}

func period(cpu *specs.LinuxCPU) int64 {
	if cpu.Period == nil || int64(*cpu.Period) <= 0 {
		return defaultPeriod
	}
	return int64(*cpu.Period)
}

// namesHostHardware tells whether a cgroup v2 file is about the host's devices or CPUs.
func namesHostHardware(file string) bool {
	controller, _, _ := strings.Cut(file, ".")
	return controller == "io" || controller == "cpuset" || controller == "rdma" || controller == "misc"
}

func unifiedFor(all map[string]string, host bool) map[string]string {
	kept := maps.Clone(all)
	maps.DeleteFunc(kept, func(file, _ string) bool { return namesHostHardware(file) != host })
	return kept
}

// GuestResources returns the limits of the container's cgroup in the guest,
// but for the cpuset, which depends on the VM. See [Size.GuestCPUs].
func GuestResources(all specs.LinuxResources) *specs.LinuxResources {
	guest := &specs.LinuxResources{
		Devices: all.Devices, Memory: all.Memory, Pids: all.Pids,
		HugepageLimits: all.HugepageLimits, Unified: unifiedFor(all.Unified, false),
	}
	if cpu := all.CPU; cpu != nil {
		guest.CPU = &specs.LinuxCPU{Shares: cpu.Shares, Quota: cpu.Quota, Period: cpu.Period, Burst: cpu.Burst, Idle: cpu.Idle}
	}
	return guest
}

// HostResources returns the limits of the cgroup that holds the VM and its
// helpers. They are there for a guest that has escaped its own, and leave
// room enough that an honest one never meets them.
func HostResources(all specs.LinuxResources, size Size, vmmMiB int64) *specs.LinuxResources {
	const pageTableShare = 128
	host := &specs.LinuxResources{
		Memory:  &specs.LinuxMemory{Limit: new((size.MemoryMiB + size.MemoryMiB/pageTableShare + vmmMiB + helpersMiB) << 20)},
		Pids:    &specs.LinuxPids{Limit: new(int64(hostPids))},
		BlockIO: all.BlockIO, Network: all.Network, Rdma: all.Rdma, Unified: unifiedFor(all.Unified, true),
	}
	if all.CPU != nil {
		cpu := *all.CPU
		cpu.Burst = nil
		if CPULimit(all) > 0 {
			// One CPU more, for the devices and the file server.
			cpu.Quota = new(*cpu.Quota + period(&cpu))
		}
		host.CPU = &cpu
	}
	return host
}
