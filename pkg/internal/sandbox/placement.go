package sandbox

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/protocol"
)

// Placement is a new container's plan, and where it is to run: in a sandbox of its
// own, in its pod's, or as a sidecar in another container's.
type Placement struct {
	Plan *plan.Plan

	root state.Root
	in   plan.Input
	// sandbox is the record of the one to join, or of the one to start.
	sandbox *state.Sandbox
	// A sidecar is a member that no pod has planned for. It names its sandbox only
	// by the network namespace that it joins.
	sidecar bool
	// machine is for a sandbox to start, and joins for one to join.
	machine vmm.Machine
	joins   map[specs.LinuxNamespaceType]protocol.ContainerID
}

// Place plans a container in the sandbox that its spec names, and refuses what
// cannot be carried out there. It makes nothing.
func Place(root state.Root, id string, in plan.Input) (_ *Placement, err error) {
	p := &Placement{root: root, in: in}
	if err := p.find(); err != nil {
		return nil, err
	}
	p.in.Pod.OlderGuest = p.in.Pod.Joins && p.sandbox.Revision < protocol.CurrentRevision
	if p.Plan, err = plan.New(p.in); err != nil {
		return nil, err
	}
	switch {
	case p.sidecar:
		return p, p.admit(checkSidecar)
	case p.in.Pod.Joins:
		return p, p.admit(checkPodMember)
	}
	return p, p.describeSandbox(id)
}

// Assign writes the placement into the container's record.
func (p *Placement) Assign(c *state.Container) {
	if p.in.Pod.Joins {
		c.Joined, c.User = p.sandbox.ID, p.sandbox.User
	}
}

func (p *Placement) find() (err error) {
	switch pod := bundle.PodOf(p.in.Spec.Annotations); {
	case pod.IsSandbox:
		p.in.Pod.Resources = &pod.Resources
	case pod.Sandbox != "":
		if p.sandbox, err = findStarted(p.root, pod.Sandbox); err != nil {
			return err
		}
		if !p.sandbox.Pod {
			return fmt.Errorf("container %s is not the running sandbox of a pod; start the pod first", pod.Sandbox)
		}
		p.in.Pod = plan.Pod{Joins: true, Annotations: p.sandbox.Annotations}
	default:
		if p.sandbox, err = findByNetwork(p.root, p.in.Spec); p.sandbox != nil {
			p.sidecar, p.in.Pod = true, plan.Pod{Joins: true, Annotations: inheritance(p.sandbox, p.in.Spec.Annotations, p.in.Settings)}
		}
	}
	return err
}

func (p *Placement) describeSandbox(id string) (err error) {
	wanted, operator := p.Plan, p.in.Settings
	for kind, path := range wanted.Namespaces {
		// An engine that prepares a network pins it to a file.
		if kind != specs.NetworkNamespace || pidOf(path) != 0 {
			return p.errForeignNamespace(kind, path)
		}
	}
	driver := drivers.For(operator.VMM, operator.FirecrackerDir)
	if _, err := driver.Program(); err != nil {
		return err
	}
	if p.machine, err = p.describeMachine(); err != nil {
		return err
	}
	s := &state.Sandbox{
		Format: state.Format, ID: id, Annotations: p.in.Spec.Annotations, Profile: wanted.Profile, ProfileOrigin: wanted.ProfileOrigin,
		Revision: protocol.FirstRevision, Resources: wanted.Resources,
		Size: state.Size(wanted.Size), OverheadMiB: driver.Traits().OverheadMiB,
		Egress: wanted.Egress, NetworkNamespace: wanted.Namespaces[specs.NetworkNamespace],
	}
	if pod := p.in.Pod.Resources; pod != nil {
		s.Pod, s.Resources = true, *pod
	}
	if p.in.Checkpoint != nil {
		s.UnpackedDir = operator.UnpackedDir()
	}
	scratch := filepath.Join(operator.ScratchDir(), hostproc.BootID()+"-"+rand.Text())
	if s.SpoolPath = scratch + ".spool"; wanted.Disk != nil {
		s.DiskPath = scratch
	}
	for i, share := range wanted.Shares {
		if filepath.Clean(wanted.Guest.Mounts[i].Destination) == resolvConf {
			s.ResolvConf = share.Source
		}
	}
	p.sandbox = s
	s.Origin, err = json.Marshal(checkpoint.Origin{
		Protocol: protocol.Version, VMM: operator.VMM, Machine: p.machine, Hostname: wanted.Guest.Hostname, Terms: wanted.Terms,
	})
	return err
}

func (p *Placement) describeMachine() (machine vmm.Machine, err error) {
	wanted, saved := p.Plan, p.in.Checkpoint
	if saved != nil {
		machine = saved.Machine
	} else {
		machine = vmm.Machine{CPUs: wanted.Size.CPUs, KernelArgs: p.in.Settings.KernelArgs, Disk: wanted.Disk}
		machine.SetMemory(wanted.Size.MemoryMiB, wanted.Size.ReserveGiB())
	}
	// A restored VM does not read these again, but QEMU must be given some.
	if machine.Kernel, machine.Initramfs, err = p.in.Settings.GuestFiles(); err != nil || saved != nil || !wanted.LoadsModules {
		return machine, err
	}
	machine.Modules = settings.ModulesBeside(machine.Initramfs)
	return machine, nil
}
