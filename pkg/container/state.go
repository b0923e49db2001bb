package container

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

// StatePaused is the status that runc adds to those of the specification.
const StatePaused specs.ContainerState = "paused"

// stateFormat is the version of record. Later releases read every earlier one.
const stateFormat = 1

// The files of a container's state folder.
const (
	stateFile = "state.json"
	// spareFile is the state as of creation. It lets a container whose state
	// is damaged still be removed whole.
	spareFile        = "created.json"
	monitorSocket    = "monitor.sock"
	fileServerSocket = "files.sock"
	monitorLogFile   = "monitor.log"
)

// record is what is saved of a container.
type record struct {
	Format      int                  `json:"format"`
	ID          string               `json:"id"`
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
	User   int        `json:"user"`
	Cgroup hostCgroup `json:"cgroup"`

	Resources specs.LinuxResources `json:"resources"`
	// Ceiling holds the limits at creation, under a profile.
	Ceiling   *specs.LinuxResources `json:"ceiling,omitempty"`
	Profile   string                `json:"profile,omitempty"`
	ReportDir string                `json:"reportDir"`

	// Either the container has a VM, or it runs in that of the container Sandbox.
	VM      *vmRecord `json:"vm,omitempty"`
	Sandbox string    `json:"sandbox,omitempty"`
}

// vmRecord is what is saved of a VM.
type vmRecord struct {
	Size        bundle.Size `json:"size"`
	OverheadMiB int64       `json:"overheadMiB"`
	// StandIns is how many execs the host's cgroup has been given room for.
	StandIns int `json:"standIns,omitempty"`
	// PodResources replaces the container's own limits on the host, in a pod.
	PodResources *specs.LinuxResources `json:"podResources,omitempty"`
	Egress       egressRules           `json:"egress"`
	// NetworkNamespace is the path of one that an engine made, if it did.
	NetworkNamespace string `json:"networkNamespace,omitempty"`
	// ResolvConf is the file that the engine mounts on /etc/resolv.conf.
	ResolvConf string `json:"resolvConf,omitempty"`
	DiskPath   string `json:"diskPath,omitempty"`
}

// Container is a handle on a container.
type Container struct {
	runtime *Runtime
	dir     *os.File
	record  record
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

// State returns the container's state.
func (c *Container) State() State {
	return State{
		State: c.ociState(c.status()), Rootfs: c.record.Rootfs, Created: c.record.Created,
		Owner: "root", ReportDir: c.record.ReportDir,
	}
}

func (c *Container) ociState(status specs.ContainerState) specs.State {
	state := specs.State{
		Version: specs.Version, ID: c.record.ID, Status: status,
		Bundle: c.record.Bundle, Annotations: c.record.Annotations,
	}
	if status != specs.StateStopped {
		state.Pid = c.record.StandIn.PID
	}
	return state
}

// status is the saved one for as long as the process that it rests on lives.
func (c *Container) status() specs.ContainerState {
	witness := c.record.StandIn
	if c.record.Status == specs.StateCreating {
		witness = c.record.Creator
	}
	if !witness.Alive() {
		return specs.StateStopped
	}
	return c.record.Status
}

// Process returns a copy of the first process's spec.
func (c *Container) Process() specs.Process { return *c.record.Process }

// Close releases the handle. The container stays.
func (c *Container) Close() { c.dir.Close() }

// path leads into the state folder by way of its descriptor. So it is short
// enough for a socket, and never leads to a later container of the same id.
func (c *Container) path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", c.dir.Fd(), name)
}

func (c *Container) load(name string) error {
	data, err := os.ReadFile(c.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return ErrNotExist
	}
	if err != nil {
		return err
	}
	var loaded record
	err = json.Unmarshal(data, &loaded)
	if loaded.Format > stateFormat {
		return fmt.Errorf("%w: container %s has state format %d, and this csbx reads up to %d", errNewerState, c.record.ID, loaded.Format, stateFormat)
	}
	if err != nil || loaded.Format < 1 || loaded.ID != c.record.ID || loaded.Process == nil {
		return fmt.Errorf("the saved state of container %s is damaged; remove the container with `delete --force`", c.record.ID)
	}
	c.record = loaded
	return nil
}

var errNewerState = errors.New("use the newer csbx that made it")

func (c *Container) save(names ...string) error {
	data, err := json.Marshal(c.record)
	for _, name := range names {
		if err == nil {
			err = atomicwriter.WriteFile(c.path(name), data, 0o600)
		}
	}
	if err != nil {
		return fmt.Errorf("save the state of container %s: %w", c.record.ID, err)
	}
	return nil
}

// lock keeps others from changing the container, until the returned function
// is called. Reading and signalling need no lock.
func (c *Container) lock() (unlock func(), err error) {
	fd := int(c.dir.Fd())
	for {
		if err = unix.Flock(fd, unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return func() { _ = unix.Flock(fd, unix.LOCK_UN) }, os.NewSyscallError("flock", err)
		}
	}
}

// change runs an action on the current state under the lock, and saves the result.
func (c *Container) change(action func() error) error {
	unlock, err := c.lock()
	if err != nil {
		return err
	}
	defer unlock()
	if err := c.load(stateFile); err != nil {
		return err
	}
	// A full disk must show now, and not once the guest and the state disagree.
	if err := c.save(stateFile); err != nil {
		return err
	}
	if err := action(); err != nil {
		return err
	}
	return c.save(stateFile)
}
