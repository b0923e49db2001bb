package bundle

import (
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// The annotations that containerd's CRI sets.
const (
	annotationType      = "io.kubernetes.cri.container-type"
	annotationSandbox   = "io.kubernetes.cri.sandbox-id"
	annotationMemory    = "io.kubernetes.cri.sandbox-memory"
	annotationCPUQuota  = "io.kubernetes.cri.sandbox-cpu-quota"
	annotationCPUPeriod = "io.kubernetes.cri.sandbox-cpu-period"
)

// Pod is a container's place in a Kubernetes pod.
type Pod struct {
	// IsSandbox marks the pod's first container, which brings the VM.
	IsSandbox bool
	// Sandbox is the id of that container, for each of the others.
	Sandbox string
	// Resources is the whole pod's, for sizing the VM.
	Resources specs.LinuxResources
}

// PodOf reads a spec's annotations. Outside of a pod it returns the zero Pod.
func PodOf(annotations map[string]string) Pod {
	switch annotations[annotationType] {
	case "container":
		return Pod{Sandbox: annotations[annotationSandbox]}
	case "sandbox":
		number := func(key string) int64 {
			// CRI leaves out, or sets to zero, what the pod does not limit.
			value, _ := strconv.ParseInt(annotations[key], 10, 64)
			return max(value, 0)
		}
		return Pod{IsSandbox: true, Resources: specs.LinuxResources{
			Memory: &specs.LinuxMemory{Limit: new(number(annotationMemory))},
			CPU:    &specs.LinuxCPU{Quota: new(number(annotationCPUQuota)), Period: new(uint64(number(annotationCPUPeriod)))},
		}}
	}
	return Pod{}
}

// Size returns the pod's VM. Unlike [SizeFor] it leaves little slack: a kubelet
// caps the pod at its limits plus a fixed overhead.
func (p Pod) Size(host Capacity) Size {
	const stepMiB = 32
	size := Size{MemoryMiB: host.DefaultMemory >> 20, CPUs: host.CPUs}
	if cpus := CPULimit(p.Resources); cpus > 0 {
		size.CPUs = min(size.CPUs, cpus)
	}
	if limit := MemoryLimit(p.Resources); limit > 0 {
		size.MemoryMiB = max(smallestMiB, (size.NeededMiB(min(limit, host.Memory))+stepMiB-1)/stepMiB*stepMiB)
	}
	return size
}
