// Package state keeps the files under --root: their format, and their locks.
package state

import (
	"slices"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

// Format is the version of [Record]. Later releases read every earlier one.
const Format = 1

// Record is what is saved of a container.
type Record struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	// Status is the last one that was saved. See [Record.CurrentStatus].
	Status      specs.ContainerState `json:"status"`
	Created     time.Time            `json:"created"`
	Bundle      string               `json:"bundle"`
	Rootfs      string               `json:"rootfs"`
	Annotations map[string]string    `json:"annotations,omitempty"`
	// Hooks holds those that are still to run.
	Hooks specs.Hooks `json:"hooks"`
	// Process is the first process, on which an exec is modelled.
	Process   *specs.Process     `json:"process"`
	ProcessID protocol.ProcessID `json:"processID"`

	Creator hostproc.Process `json:"creator"`
	StandIn hostproc.Process `json:"standIn"`
	// User is the uid of the stand-ins.
	User   int    `json:"user"`
	Cgroup Cgroup `json:"cgroup"`

	Resources specs.LinuxResources `json:"resources"`
	// Ceiling holds the limits that no update may loosen, if there are any.
	Ceiling *specs.LinuxResources `json:"ceiling,omitempty"`
	Profile string                `json:"profile,omitempty"`
	// Verdict has the stand-ins say why a process was stopped. Format 1 has
	// no key for it, and loading takes it from Profile.
	Verdict   bool   `json:"-"`
	ReportDir string `json:"reportDir"`

	// Unsettled is set while the guest is asked to start, pause or resume the
	// container, and WantedResources while it is given those limits. Whoever finds
	// one set and the lock free knows that the guest's answer was never seen.
	Unsettled       bool                  `json:"unsettled,omitempty"`
	WantedResources *specs.LinuxResources `json:"wantedResources,omitempty"`

	// Either the container has a VM, or it runs in that of the container
	// VMOwner. Only package sandbox looks at these two.
	VM      *VM    `json:"vm,omitempty"`
	VMOwner string `json:"sandbox,omitempty"`
}

// Cgroup is the cgroup on the host that holds a container's processes there.
type Cgroup struct {
	Path    string `json:"path"`
	Systemd bool   `json:"systemd,omitempty"`
	// Dirs fixes the folders, since a relative Path depends on who asks.
	Dirs map[string]string `json:"dirs"`
}

// VM is what is saved of a VM.
type VM struct {
	Size        bundle.Size `json:"size"`
	OverheadMiB int64       `json:"overheadMiB"`
	// SpareMiB is how much memory the VM can gain in all. Size includes AddedMiB
	// of that, but not OfferedMiB, which the guest has yet to take.
	SpareMiB   int64 `json:"spareMiB,omitempty"`
	AddedMiB   int64 `json:"addedMiB,omitempty"`
	OfferedMiB int64 `json:"offeredMiB,omitempty"`
	// ProfileOrigin is that of the owner's profile, which bounds its sidecars'.
	ProfileOrigin []string `json:"profileOrigin,omitempty"`
	// StandIns is how many execs the host's cgroup has been given room for.
	StandIns int `json:"standIns,omitempty"`
	// PodResources replaces the container's own limits on the host, in a pod.
	PodResources *specs.LinuxResources `json:"podResources,omitempty"`
	// Egress is the list in force, and FirstEgress the one that an update has replaced.
	Egress      Egress  `json:"egress"`
	FirstEgress *Egress `json:"firstEgress,omitempty"`
	// NetworkNamespace is the path of one that an engine made, if it did.
	NetworkNamespace string `json:"networkNamespace,omitempty"`
	// ResolvConf is the file that the engine mounts on /etc/resolv.conf.
	ResolvConf string `json:"resolvConf,omitempty"`
	DiskPath   string `json:"diskPath,omitempty"`
	// Origin goes into a checkpoint, and SpoolPath is for making one.
	Origin    *checkpoint.Origin `json:"origin,omitempty"`
	SpoolPath string             `json:"spoolPath,omitempty"`
	// UnpackedDir is the store that a restored VM came from.
	UnpackedDir string `json:"unpackedDir,omitempty"`
	// Revision is that of the guest's agent, which no upgrade replaces.
	Revision protocol.Revision `json:"revision,omitempty"`
}

// Egress says where a VM's packets may go.
type Egress struct {
	Filtered bool     `json:"filtered,omitempty"`
	Allow    []string `json:"allow,omitempty"`
	FromHost bool     `json:"fromHost,omitempty"`
}

// HasList reports whether allow is the VM's list, or was before it was narrowed.
// A container that asks for either may join, and gets the one in force.
func (vm *VM) HasList(allow []string) bool {
	is := func(e *Egress) bool { return e != nil && e.Filtered && slices.Equal(e.Allow, allow) }
	return is(&vm.Egress) || is(vm.FirstEgress)
}

// CurrentStatus is the saved one for as long as the process that it rests on lives.
func (r *Record) CurrentStatus() specs.ContainerState {
	witness := r.StandIn
	if r.Status == specs.StateCreating {
		witness = r.Creator
	}
	if !witness.Alive() {
		return specs.StateStopped
	}
	return r.Status
}

// Settled tells whether guest and record are known to agree, or no longer need to.
func (r *Record) Settled() bool {
	return !r.Unsettled && r.WantedResources == nil || r.CurrentStatus() == specs.StateStopped
}

// OCI returns the state that the specification defines, as of a status.
func (r *Record) OCI(status specs.ContainerState) specs.State {
	state := specs.State{Version: specs.Version, ID: r.ID, Status: status, Bundle: r.Bundle, Annotations: r.Annotations}
	if status != specs.StateStopped {
		state.Pid = r.StandIn.PID
	}
	return state
}
