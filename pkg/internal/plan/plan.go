// Package plan decides what host and guest must do for a container. Making a plan
// changes nothing, not even its input, and nothing changes a plan once it is made.
package plan

import (
	"encoding/json"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// Input is all that a plan depends on.
type Input struct {
	// Dir is the bundle's directory.
	Dir      string
	Spec     *specs.Spec
	Settings *settings.Settings
	Host     Host
	Pod      Pod
	// Limits are those that the caller asks for the container's command.
	Limits protocol.Limits
	// ShellStatus is [protocol.Confinement.ShellStatus].
	ShellStatus bool
	// Checkpoint, if set, is what the container is restored from.
	Checkpoint *checkpoint.Image
}

// Pod is what a container takes from its pod, or a sidecar from the container that
// it joins. For any other it is zero.
type Pod struct {
	// Joins says that the sandbox is there already.
	Joins bool
	// OlderGuest says that its agent puts an overlay on every root under a profile.
	OlderGuest bool
	// Annotations hold where the container has none of its own.
	Annotations map[string]string
	// Resources, if set, are those of all containers that are to share a VM
	// with this one, which only holds their namespaces.
	Resources *specs.LinuxResources
}

// Plan lists each policy on its own. A profile is one way of setting them, and
// no later step asks whether there was one.
type Plan struct {
	bundle.Split
	// Profile is a name for reports and messages.
	Profile string
	// ProfileOrigin is what a sidecar's profile is compared with.
	ProfileOrigin profile.Origin

	// Size, Disk and Egress are what the container needs of its VM. The disk's bounds
	// also hold for a root that is written to, and again for the bind mounts.
	Size   bundle.Size
	Disk   *vmm.Disk
	Egress egress.Config
	// LoadsModules gives the VM its kernel's modules, to load on demand.
	LoadsModules bool
	// Volumes are the shares that get a real file system, by index in Guest.Mounts.
	Volumes []int

	// ReadOnlyRoot shares the root read-only from the start, under an overlay in the
	// guest. SealRoot makes it so once the guest has made its mount points.
	ReadOnlyRoot, SealRoot bool
	// Mirrors gives the stand-in [Plan.Mirror] as its root.
	Mirrors bool
	// Sockets are those of the host that the guest may connect to.
	Sockets []Socket
	// NoSetuid keeps the guest from making a privileged file in a bind mount.
	NoSetuid bool
	// Ceiling holds the limits that no update may loosen.
	Ceiling *specs.LinuxResources
	// WallClock is how long the container may run. Zero is for ever.
	WallClock time.Duration
	// Limits make a run of the container's command.
	Limits protocol.Limits
	// Verdict says on stderr why a process was stopped.
	Verdict bool
	// Warnings are the notes that go to stderr too.
	Warnings []string
	// Terms are what a container that is restored from this one must share.
	Terms checkpoint.Terms

	// confining is the profile, if there is one.
	confining   *profile.Profile
	shellStatus bool
}

// New returns the plan, or refuses by name what cannot work.
func New(in Input) (*Plan, error) {
	chosen, allowed, err := choosePolicy(in)
	if err != nil {
		return nil, err
	}
	if err := in.Limits.Check(); err != nil {
		return nil, err
	}
	p := &Plan{
		Egress: allowed, LoadsModules: true, Limits: in.Limits, Verdict: in.Limits != protocol.Limits{},
		confining: chosen, shellStatus: in.ShellStatus,
	}
	spec := deepCopy(in.Spec)
	bundle.UseOwnCgroups(spec, in.Host.Host)
	if chosen != nil {
		if err := chosen.Narrow(spec); err != nil {
			return nil, err
		}
	}
	split, err := bundle.NewSplit(in.Dir, spec, in.Host.Host)
	if err != nil {
		return nil, err
	}
	p.Split, p.SealRoot = *split, split.Guest.Root.Readonly
	p.Terms = p.termsOf(in.Spec)
	p.Volumes = p.DiskMounts(in.Settings.DiskMountPoints())
	if err := p.planSockets(in, chosen != nil); err != nil {
		return nil, err
	}
	if err := p.planSize(in); err != nil {
		return nil, err
	}
	if chosen != nil {
		p.confine(chosen, in.Pod)
		if err := p.confineRoot(in, chosen.Disk); err != nil {
			return nil, err
		}
	}
	p.Mirrors = p.mirrors(in)
	switch {
	case in.Checkpoint != nil:
		return p, p.restore(in)
	case chosen != nil && in.Spec.Linux.Resources != nil:
		return p, p.noteOverruled(*in.Spec.Linux.Resources)
	}
	return p, nil
}

func deepCopy(spec *specs.Spec) (copied *specs.Spec) {
	text, _ := json.Marshal(spec) // It was JSON before.
	_ = json.Unmarshal(text, &copied)
	return copied
}

// Request returns the plan's part of what the guest is asked for, with these limits
// for the container's cgroup. Only now are a profile's filters compiled.
func (p *Plan) Request(limits *specs.LinuxResources, filters profile.Cache) (r protocol.CreateRequest, err error) {
	r = protocol.CreateRequest{Spec: new(*p.Guest), SharedMemory: p.SharedMemory, RootFlags: p.RootFlags, Rebinds: p.Rebinds, Limits: p.Limits}
	r.Spec.Linux = new(*p.Guest.Linux)
	r.Spec.Linux.Resources = limits
	for _, socket := range p.Sockets {
		r.Sockets = append(r.Sockets, socket.Socket)
	}
	if p.confining == nil {
		return r, nil
	}
	if r.Confinement, err = p.confining.Confinement(filters); err == nil {
		r.Confinement.WallClock, r.Confinement.ShellStatus = p.WallClock, p.shellStatus
	}
	return r, err
}

// confine sets the policies that a profile stands for.
func (p *Plan) confine(chosen *profile.Profile, pod Pod) {
	resources, disk := p.Resources, chosen.Disk
	if p.WallClock = chosen.WallClock(); pod.Resources != nil {
		// Each of the pod's containers has a clock of its own.
		resources, p.WallClock = *pod.Resources, 0
	}
	if quota := bundle.CPULimit(resources); quota > 0 {
		// So that `make -j$(nproc)` stays within the profile's limits.
		p.Size.CPUs = min(p.Size.CPUs, quota)
	}
	p.Profile, p.ProfileOrigin = chosen.Name, chosen.Origin
	p.Disk = &vmm.Disk{Bytes: disk.Bytes, BytesPerSecond: disk.BytesPerSecond, IOPS: disk.IOPS}
	p.LoadsModules = false
	p.Ceiling = new(p.Resources)
	p.NoSetuid, p.Verdict = true, true
}
