package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
)

const (
	// startMemory is what a guest starts with if its container has no limit.
	startMemory = 2 << 30
	// A VM whose containers cannot use the whole host has headroom for updates and sidecars:
	// so many times what it starts with, and at least a fixed size. That is not the
	// host's size, since KVM keeps tables for all of a VM, used or not.
	headroomFactor      = 4
	headroomMiB         = 32 << 10
	confinedHeadroomMiB = 8 << 10
	// usualAddressBits stands for those of a CPU that does not tell.
	usualAddressBits = 39
)

// planSize sizes the VM that the container would need.
func (p *Plan) planSize(in Input) (err error) {
	traits, bits := drivers.For(in.Settings.VMM, "").Traits(), cmp.Or(in.Host.AddressBits, usualAddressBits)
	if saved := in.Checkpoint; saved != nil && saved.Machine.MemoryMiB > traits.AddressableMiB(bits) {
		return fmt.Errorf("the checkpoint's VM of %d GiB is beyond the %d address bits of this CPU; restore it on a host like the one that made it, "+
			"or save a container that has a memory limit", saved.Machine.MemoryMiB>>10, bits)
	}
	host := min(in.Host.Memory, traits.MostMiB(bits)<<20)
	// Such a host charges a VM in full as it starts, so it gets no more than it is known to need.
	strict := in.Host.StrictOvercommit && traits.CommitsMemory
	capacity, unlimited := in.capacity(host, strict)
	resources := p.Resources
	if in.Pod.Resources != nil {
		resources = *in.Pod.Resources
		p.Size = bundle.Pod{Resources: resources}.Size(capacity)
	} else if p.Size, err = bundle.SizeFor(resources, capacity); err != nil {
		return err
	}
	size, isLimited := &p.Size, bundle.MemoryLimit(resources) > 0
	size.MemoryMiB = min(size.MemoryMiB, traits.MostMiB(bits))
	size.UnlimitedMiB, size.TotalMiB = unlimited>>20, size.MemoryMiB
	// A guest that cannot park its reserve writes a map of it, which a pod's overhead does not cover.
	tooCostly := in.Host.LacksHugePages && !traits.Emulated && in.Pod.Resources != nil && isLimited
	if !strict && !tooCostly {
		mostMiB := max(headroomMiB, headroomFactor*size.MemoryMiB)
		if p.confining != nil {
			mostMiB = max(confinedHeadroomMiB, headroomFactor*size.MemoryMiB)
		}
		if !isLimited {
			mostMiB = max(mostMiB, size.NeededMiB(unlimited))
		}
		size.Reserve(min(mostMiB, host>>20))
	} else if !isLimited && !in.Pod.Joins && in.Settings.MaxMemory == 0 && in.Settings.DefaultMemory == 0 {
		p.Notes = append(p.Notes, fmt.Sprintf("vm.overcommit_memory is 2, so the host sets all of a VM's memory aside, "+
			"and a container with no limit gets %d MiB; set a limit, or max_memory in config.toml", size.UnlimitedMiB))
	}
	if size.FillsHost = size.TotalMiB >= host>>20; !size.FillsHost {
		p.sizeTmpfs(in.Host.Memory)
	}
	return nil
}

// capacity also returns what containers with no limit can use.
func (in Input) capacity(host int64, strict bool) (_ bundle.Capacity, unlimited int64) {
	cpus := min(in.Host.CPUs, cmp.Or(in.Settings.MaxCPUs, vmm.MaxCPUs), vmm.MaxCPUs)
	most, start, sizer := int64(in.Settings.MaxMemory), int64(in.Settings.DefaultMemory), bundle.Size{CPUs: cpus}
	if strict && most == 0 {
		start = cmp.Or(start, startMemory)
	}
	unlimited = min(host, cmp.Or(most, host))
	switch needed := sizer.NeededMiB(unlimited) << 20; {
	case start > 0:
		unlimited = min(unlimited, bundle.UsableMiB(start>>20)<<20)
		start = min(start, needed)
	case strict:
		start = needed
	default:
		start = min(startMemory, needed)
	}
	return bundle.Capacity{DefaultMemory: start, Memory: host, CPUs: cpus}, unlimited
}

// sizeTmpfs gives each tmpfs that has no size the one that it would have on the
// host. The guest's kernel would take half of the VM.
func (p *Plan) sizeTmpfs(hostMemory int64) {
	isSize := func(option string) bool {
		return strings.HasPrefix(option, "size=") || strings.HasPrefix(option, "nr_blocks=")
	}
	for i, mount := range p.Guest.Mounts {
		if mount.Type == "tmpfs" && !slices.ContainsFunc(mount.Options, isSize) {
			p.Guest.Mounts[i].Options = append(slices.Clip(mount.Options), fmt.Sprintf("size=%dk", hostMemory/2>>10))
		}
	}
}
