package bundle

import (
	"maps"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const (
	// helpersMiB is for the monitor, the file server and the stand-ins.
	helpersMiB = 160
	// hostPids is for the threads of all helpers.
	hostPids      = 4096
	defaultPeriod = 100_000
)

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

// MemoryLimit returns the limit in bytes. Zero or less is none.
func MemoryLimit(resources specs.LinuxResources) int64 {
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
	// A guest has a 64th of its reserve free from the start, and KVM keeps tables for all of it.
	const pageTableShare, reserveShare = 128, 48
	limit := (size.MemoryMiB + size.MemoryMiB/pageTableShare + size.TotalMiB/reserveShare + vmmMiB + helpersMiB) << 20
	host := &specs.LinuxResources{
		// A hostile guest can touch its whole reserve, so swap is bounded too. This counts both.
		Memory:  &specs.LinuxMemory{Limit: &limit, Swap: new(2 * limit)},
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
