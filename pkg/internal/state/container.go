// Package state keeps the files under --root: a record for each container and one
// for each sandbox, each with its lock. The stored types are this package's own,
// so that no change elsewhere changes the format.
package state

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

// Container is what is saved of a container.
type Container struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	// Status is the last one that was saved. See [Container.CurrentStatus].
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
	Ceiling   *specs.LinuxResources `json:"ceiling,omitempty"`
	Profile   string                `json:"profile,omitempty"`
	ReportDir string                `json:"reportDir"`

	// Unsettled is set while the guest is asked to start, pause or resume the
	// container, and WantedResources while it is given those limits. Whoever finds
	// one set and the lock free knows that the guest's answer was never seen.
	Unsettled       bool                  `json:"unsettled,omitempty"`
	WantedResources *specs.LinuxResources `json:"wantedResources,omitempty"`

	// Joined is the sandbox that the container has joined. It is empty for the
	// first container, which the sandbox was started for.
	Joined string `json:"sandbox,omitempty"`
	// VM is only in format 1; see [Dir.sandboxOfFormat1]. Such a record is saved in
	// that format again, since a `run` of 0.2.0 may still be waiting to delete it.
	VM json.RawMessage `json:"vm,omitempty"`
}

// Cgroup is the cgroup on the host that holds a container's processes there.
type Cgroup struct {
	Path    string `json:"path"`
	Systemd bool   `json:"systemd,omitempty"`
	// Dirs fixes the directories, since a relative Path depends on who asks.
	Dirs map[string]string `json:"dirs"`
}

// SandboxID is the id of the sandbox's first container.
func (c *Container) SandboxID() string { return cmp.Or(c.Joined, c.ID) }

// CurrentStatus is the saved one for as long as the process that it rests on lives.
func (c *Container) CurrentStatus() specs.ContainerState {
	witness := c.StandIn
	if c.Status == specs.StateCreating {
		witness = c.Creator
	}
	if !witness.Alive() {
		return specs.StateStopped
	}
	return c.Status
}

// Settled tells whether guest and record are known to agree, or no longer need to.
func (c *Container) Settled() bool {
	return !c.Unsettled && c.WantedResources == nil || c.CurrentStatus() == specs.StateStopped
}

// OCI returns the state that the specification defines, as of a status.
func (c *Container) OCI(status specs.ContainerState) specs.State {
	state := specs.State{Version: specs.Version, ID: c.ID, Status: status, Bundle: c.Bundle, Annotations: c.Annotations}
	if status != specs.StateStopped {
		state.Pid = c.StandIn.PID
	}
	return state
}

func (c *Container) decode(data []byte) bool {
	var loaded Container
	ok := json.Unmarshal(data, &loaded) == nil && loaded.Process != nil
	if ok {
		*c = loaded
	}
	return ok
}

// ContainerEntry is a container's open directory, and its record as last read or changed.
type ContainerEntry struct {
	Container
	file
}
