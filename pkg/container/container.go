package container

import (
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/internal/state"
)

// StatePaused is the status that runc adds to those of the specification.
const StatePaused specs.ContainerState = "paused"

// Container is a handle on a container, for one goroutine at a time.
type Container struct {
	runtime *Runtime
	entry   *state.ContainerEntry
	member  *sandbox.Member
}

func (r *Runtime) container(entry *state.ContainerEntry) *Container {
	return &Container{runtime: r, entry: entry, member: sandbox.MemberOf(entry, r.log)}
}

// State is a container's state, as `runc state` prints it.
type State struct {
	specs.State
	Rootfs  string    `json:"rootfs"`
	Created time.Time `json:"created"`
	Owner   string    `json:"owner"`
	// ReportDir holds the container's report.
	ReportDir string `json:"reportDir"`
}

func stateOf(r *state.Container) State {
	return State{State: r.OCI(r.CurrentStatus()), Rootfs: r.Rootfs, Created: r.Created, Owner: "root", ReportDir: r.ReportDir}
}

// State returns the container's state.
func (c *Container) State() State { return stateOf(&c.entry.Container) }

// Process returns a copy of the first process's spec.
func (c *Container) Process() specs.Process { return *c.entry.Process }

// PIDs returns the container's processes on the host: its stand-ins, VMM and
// helpers. A pid of the guest would mean nothing here.
func (c *Container) PIDs() ([]int, error) { return c.member.PIDs() }

// Close releases the handle. The container stays.
func (c *Container) Close() { c.entry.Close() }
