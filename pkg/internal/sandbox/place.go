package sandbox

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/internal/vmm/qemu"
	"github.com/csbx/csbx/pkg/protocol"
)

// Place is where a new container is to run: in a sandbox of its own, in its
// pod's, or as a sidecar in another container's.
type Place struct {
	// Pod is for the container's plan.
	Pod plan.Pod

	root state.Root
	// owner is the first container of the sandbox to join, if there is one.
	owner   *state.Record
	sidecar bool

	// image is the checkpoint to restore, if any, and unpacked the folder of its parts.
	image    *checkpoint.Image
	unpacked string

	// Admit sets the rest.
	plan     *plan.Plan
	settings *settings.Settings
	machine  vmm.Machine
	joins    map[specs.LinuxNamespaceType]protocol.ContainerID
}

// Find returns the place that a container's spec names.
func Find(root state.Root, spec *specs.Spec, operator *settings.Settings) (_ *Place, err error) {
	p := &Place{root: root}
	switch pod := bundle.PodOf(spec.Annotations); {
	case pod.IsSandbox:
		p.Pod.Resources = &pod.Resources
	case pod.Sandbox != "":
		if p.owner, err = findOwner(root, pod.Sandbox); err != nil {
			return nil, err
		}
		if p.owner.VM.PodResources == nil {
			return nil, fmt.Errorf("container %s is not the running sandbox of a pod; start the pod first", pod.Sandbox)
		}
		p.Pod.Annotations = p.owner.Annotations
	default:
		if p.owner, err = findNetworkOwner(root, spec); p.owner != nil {
			p.sidecar, p.Pod.Annotations = true, inheritance(p.owner, spec.Annotations, operator)
		}
	}
	return p, err
}

// Admit refuses a plan that cannot be carried out here, and otherwise writes
// the place into the container's record. It makes nothing.
func (p *Place) Admit(wanted *plan.Plan, operator *settings.Settings, record *state.Record) error {
	p.plan, p.settings = wanted, operator
	if p.owner != nil {
		return p.admitMember(record)
	}
	return p.admitOwner(record)
}

var processNamespace = regexp.MustCompile(`^/proc/(\d+)/(?:task/\d+/)?ns/\w+$`)

func (p *Place) admitOwner(record *state.Record) (err error) {
	wanted, operator := p.plan, p.settings
	for kind, path := range wanted.Namespaces {
		// An engine that prepares a network pins it to a file.
		if kind != specs.NetworkNamespace || processNamespace.MatchString(path) {
			return p.errForeignNamespace(kind, path)
		}
	}
	if _, err := monitor.NewDriver(operator.VMM, operator.FirecrackerDir); err != nil {
		return err
	}
	p.machine = vmm.Machine{MemoryMiB: wanted.Size.MemoryMiB, CPUs: wanted.Size.CPUs, KernelArgs: operator.KernelArgs, Disk: wanted.Disk}
	if p.machine.Kernel, p.machine.Initramfs, err = operator.GuestFiles(); err != nil {
		return err
	}
	if wanted.LoadsModules {
		p.machine.Modules = settings.ModulesBeside(p.machine.Initramfs)
	}
	vm := &state.VM{
		Size: wanted.Size, OverheadMiB: firecracker.OverheadMiB, PodResources: p.Pod.Resources, ProfileOrigin: wanted.ProfileOrigin,
		Egress: state.Egress(wanted.Egress), NetworkNamespace: wanted.Namespaces[specs.NetworkNamespace],
	}
	if operator.VMM == settings.QEMU {
		vm.OverheadMiB = qemu.OverheadMiB
	} else if p.machine.Modules != "" {
		// The guest's driver is a module.
		p.machine.SpareMiB, vm.SpareMiB = wanted.SpareMiB, wanted.SpareMiB
	}
	if saved := p.image; saved != nil {
		// The kernel and the initramfs are not read again, but QEMU must be given some.
		kernel, initramfs := p.machine.Kernel, p.machine.Initramfs
		p.machine = saved.Machine
		p.machine.Kernel, p.machine.Initramfs = kernel, initramfs
		vm.SpareMiB, vm.AddedMiB, vm.OfferedMiB = saved.Machine.SpareMiB, saved.AddedMiB, saved.OfferedMiB
		vm.UnpackedDir = operator.UnpackedDir()
	}
	vm.Origin = &checkpoint.Origin{
		Protocol: protocol.Version, VMM: operator.VMM, Machine: p.machine, Hostname: wanted.Guest.Hostname, Terms: wanted.Terms,
	}
	scratch := filepath.Join(operator.ScratchDir(), hostproc.BootID()+"-"+string(record.ProcessID))
	if vm.SpoolPath = scratch + ".spool"; wanted.Disk != nil {
		vm.DiskPath = scratch
	}
	for i, share := range wanted.Shares {
		if filepath.Clean(wanted.Guest.Mounts[i].Destination) == resolvConf {
			vm.ResolvConf = share.Source
		}
	}
	record.VM = vm
	return nil
}

// admitMember is for a VM whose size, scratch disk and egress rules are settled.
func (p *Place) admitMember(record *state.Record) error {
	wanted, vm, check := p.plan, p.owner.VM, checkPodMember
	if p.sidecar {
		check = checkSidecar
	}
	if err := check(wanted, p.owner); err != nil {
		return err
	}
	p.joins = map[specs.LinuxNamespaceType]protocol.ContainerID{}
	for kind, path := range wanted.Namespaces {
		if p.joins[kind] = protocol.ContainerID(p.holderOf(kind, path)); p.joins[kind] == "" {
			return p.errForeignNamespace(kind, path)
		}
	}
	if p.joins[specs.NetworkNamespace] == "" {
		return fmt.Errorf("a container of a pod must join the pod's network namespace; name /proc/%d/ns/net", p.owner.StandIn.PID)
	}
	record.VMOwner, record.User = p.owner.ID, p.owner.User
	if p.sidecar {
		return nil // Its memory is seen to under the owner's lock.
	}
	return vm.Size.Check(specs.LinuxResources{Memory: wanted.Resources.Memory})
}

func checkPodMember(wanted *plan.Plan, owner *state.Record) error {
	switch vm := owner.VM; {
	case wanted.Disk != nil && vm.DiskPath == "":
		return errors.New("a container of a pod can have a profile only if the pod has one; put the annotation on the pod")
	case wanted.Ceiling == nil && owner.Ceiling != nil:
		return fmt.Errorf("the pod runs under the profile %s, and this container has none; use the pod's runtime", owner.Profile)
	case wanted.Egress.Filtered && !vm.HasList(wanted.Egress.Allow):
		return errors.New("egress rules hold for a whole pod, and this container's differ from the pod's; put the annotation on the pod")
	}
	return nil
}

// holderOf returns the container of the sandbox that a namespace's path stands for.
func (p *Place) holderOf(kind specs.LinuxNamespaceType, path string) string {
	if holderIn([]state.Record{*p.owner}, kind, path) != nil {
		return p.owner.ID
	}
	// A debug container joins the pid namespace of the one that it looks at.
	if other := holderIn(living(p.root), kind, path); other != nil && other.VMOwner == p.owner.ID {
		return other.ID
	}
	return ""
}
