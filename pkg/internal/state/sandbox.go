package state

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

// Sandbox is what is saved of a VM and its host processes.
type Sandbox struct {
	Format int `json:"format"`
	// ID, Cgroup, Annotations and Profile are those of its first container.
	ID          string            `json:"id"`
	Cgroup      Cgroup            `json:"cgroup"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Profile     string            `json:"profile,omitempty"`
	// ProfileOrigin bounds the profiles of sidecars.
	ProfileOrigin []string `json:"profileOrigin,omitempty"`

	Monitor hostproc.Process `json:"monitor"`
	// User is the monitor's uid, which no other sandbox has.
	User int `json:"user"`
	// Revision is that of the guest's agent, which no upgrade replaces.
	Revision protocol.Revision `json:"revision"`

	// Resources are the limits from which the host's follow: the whole Pod's, or
	// else the first container's.
	Resources specs.LinuxResources `json:"resources"`
	Pod       bool                 `json:"pod,omitempty"`

	Size        Size  `json:"size"`
	OverheadMiB int64 `json:"overheadMiB"`
	// StandIns is how many execs the host's cgroup has been given room for.
	StandIns int `json:"standIns,omitempty"`

	// Egress is the list in force, and FirstEgress the one that an update has replaced.
	Egress      egress.Config  `json:"egress"`
	FirstEgress *egress.Config `json:"firstEgress,omitempty"`
	// NetworkNamespace is the path of one that an engine made, if it did.
	NetworkNamespace string `json:"networkNamespace,omitempty"`
	// ResolvConf is the file that the engine mounts on /etc/resolv.conf.
	ResolvConf string `json:"resolvConf,omitempty"`

	DiskPath string `json:"diskPath,omitempty"`
	// Origin goes into a checkpoint, and is in that format. SpoolPath is for making one.
	Origin    json.RawMessage `json:"origin,omitempty"`
	SpoolPath string          `json:"spoolPath,omitempty"`
	// UnpackedDir is the store that a restored VM came from.
	UnpackedDir string `json:"unpackedDir,omitempty"`
}

// Size is a VM's, as package bundle explains it.
type Size struct {
	MemoryMiB    int64 `json:"memoryMiB"`
	CPUs         int   `json:"cpus"`
	TotalMiB     int64 `json:"totalMiB,omitempty"`
	UnlimitedMiB int64 `json:"unlimitedMiB,omitempty"`
	FillsHost    bool  `json:"fillsHost,omitempty"`
}

// HasList reports whether allow is the sandbox's list, or was before it was narrowed.
// A container that asks for either may join, and gets the one in force.
func (s *Sandbox) HasList(allow []string) bool {
	is := func(e *egress.Config) bool { return e != nil && e.Filtered && slices.Equal(e.Allow, allow) }
	return is(&s.Egress) || is(s.FirstEgress)
}

// Has tells whether a container is a member. The id alone may be a later sandbox's.
func (s *Sandbox) Has(c *Container) bool { return c.SandboxID() == s.ID && c.User == s.User }

func (s *Sandbox) decode(data []byte) bool {
	var loaded Sandbox
	ok := json.Unmarshal(data, &loaded) == nil
	if ok {
		*s = loaded
	}
	return ok
}

// SandboxEntry is a sandbox's record as last read or changed. Whoever needs a
// container's lock too takes that first.
type SandboxEntry struct {
	Sandbox
	file
}

// OpenSandbox finds the files of the container's sandbox, and reads nothing. The caller closes it.
func (c *ContainerEntry) OpenSandbox() (*SandboxEntry, error) {
	path := c.Path(".")
	if c.Joined != "" {
		path = c.Root.path(c.Joined)
	}
	dir, err := c.Root.open(cmp.Or(c.Joined, c.id), path)
	if err != nil {
		return nil, err
	}
	e := new(SandboxEntry)
	e.file = file{Dir: dir, record: &e.Sandbox, name: sandboxFile, spare: sandboxSpare, migrate: dir.sandboxOfFormat1}
	return e, nil
}
