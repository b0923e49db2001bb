package protocol

import (
	"fmt"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// The agent's methods.
const (
	// Hello comes first. It makes a booted or restored guest this sandbox's own.
	Hello Method[HelloRequest, HelloResponse] = "Hello"
	// SyncClock corrects the guest's clock, which drifts and misses host suspends.
	SyncClock Method[ClockRequest, ClockResponse] = "SyncClock"
	// ConfigureNetwork makes the sandbox's network namespace match the request.
	ConfigureNetwork Method[Network, Empty] = "ConfigureNetwork"

	// Create prepares a container, whose first process waits for Start.
	Create Method[CreateRequest, Warnings] = "Create"
	// Start lets a created container run its program.
	Start Method[ContainerID, Empty] = "Start"
	// Exec starts another process in a container.
	Exec Method[ExecRequest, Warnings] = "Exec"
	// Kill signals a container's first process, or all of them.
	Kill Method[KillRequest, Empty] = "Kill"
	// Pause freezes a container, and returns once its writes are on the host.
	Pause Method[ContainerID, Empty] = "Pause"
	// Resume thaws a container.
	Resume Method[ContainerID, Empty] = "Resume"
	// Update sets a container's limits.
	Update Method[UpdateRequest, Empty] = "Update"
	// Stats reads a container's cgroup.
	Stats Method[ContainerID, StatsResponse] = "Stats"
)

// MaxProcesses bounds the processes with a stand-in in one sandbox.
const MaxProcesses = 256

// ErrTooManyProcesses refuses a process beyond [MaxProcesses].
var ErrTooManyProcesses = fmt.Errorf("the sandbox already has %d containers and execs; wait for one to end", MaxProcesses)

// HelloRequest carries what a guest cannot know from its snapshot.
type HelloRequest struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Entropy []byte    `json:"entropy"`
}

// HelloResponse identifies the guest.
type HelloResponse struct {
	Version  int      `json:"version"`
	Kernel   string   `json:"kernel"`
	Revision Revision `json:"revision,omitempty"`
}

// Attachment names the streams that a stand-in opens for a new process.
type Attachment struct {
	Process ProcessID `json:"process"`
	// MergedOutput says that stdout and stderr are one file on the host, so
	// they share one pipe in the guest and keep their order.
	MergedOutput bool `json:"mergedOutput,omitempty"`
	// BareNewlines keeps the process's terminal from turning LF into CR LF.
	BareNewlines bool `json:"bareNewlines,omitempty"`
}

// CreateRequest describes a container in the guest's terms.
type CreateRequest struct {
	Container  ContainerID `json:"container"`
	Attachment Attachment  `json:"attachment"`
	// Spec holds no path of the host. The agent fills in the root, the
	// sources of the bind mounts and the paths of the joined namespaces.
	Spec *specs.Spec     `json:"spec"`
	Root fileshare.Mount `json:"root"`
	// Binds and SharedMemory are keyed by index in Spec.Mounts.
	Binds        map[int]fileshare.Mount `json:"binds,omitempty"`
	SharedMemory map[int]SharedMemory    `json:"sharedMemory,omitempty"`
	RootFlags    RootFlags               `json:"rootFlags,omitzero"`
	// Rebinds has, by the same index, the binds whose source is a path in the
	// container.
	Rebinds map[int]string `json:"rebinds,omitempty"`
	// Below has the mounts below the root or a bind, parents first.
	Below map[fileshare.ExportID][]fileshare.Submount `json:"below,omitempty"`
	// Disks lists the Binds that stand for the file system in their [DiskImage].
	Disks []int `json:"disks,omitempty"`
	// Sockets are in the order of their mounts.
	Sockets []Socket `json:"sockets,omitempty"`
	// Joins names the container whose namespace of each type this one shares.
	Joins        map[specs.LinuxNamespaceType]ContainerID `json:"joins,omitempty"`
	NoNewKeyring bool                                     `json:"noNewKeyring,omitempty"`
	// Confinement is set under a profile.
	Confinement *Confinement `json:"confinement,omitempty"`
	// Limits make a run of the container's command.
	Limits Limits `json:"limits,omitzero"`
}

// DiskImage is the file in a volume that holds an ext4 file system for the guest.
const DiskImage = "csbx-disk.ext4"

// RootFlags are restrictions of the host's mount that holds a container's root.
type RootFlags struct {
	NoSetuid   bool `json:"noSetuid,omitempty"`
	NoExec     bool `json:"noExec,omitempty"`
	NoSymlinks bool `json:"noSymlinks,omitempty"`
}

// SharedMemory is a guest tmpfs that stands for an engine's /dev/shm mount.
type SharedMemory struct {
	// Key is the same for containers that mount the same folder of the host.
	Key  string `json:"key"`
	Size int64  `json:"size"`
}

// ExecRequest describes a further process of a container.
type ExecRequest struct {
	Container  ContainerID    `json:"container"`
	Attachment Attachment     `json:"attachment"`
	Process    *specs.Process `json:"process"`
	// Cgroup is a child of the container's cgroup to run in, if any.
	Cgroup string `json:"cgroup,omitempty"`
	// Limits, even empty ones, ask for a cgroup of its own, as every exec under
	// a profile has.
	Limits *Limits `json:"limits,omitempty"`
}

// KillRequest is a signal for a container.
type KillRequest struct {
	Container ContainerID `json:"container"`
	Signal    int         `json:"signal"`
	All       bool        `json:"all,omitempty"`
}

// UpdateRequest holds all of a container's limits, changed or not.
type UpdateRequest struct {
	Container ContainerID           `json:"container"`
	Resources *specs.LinuxResources `json:"resources"`
}

// StatsResponse is a reading of a container's cgroup in the guest.
type StatsResponse struct {
	Cgroup cgroups.Stats `json:"cgroup"`
}
