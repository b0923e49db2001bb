// Package hostbundle makes a bundle with no image, from the host's own toolchain
// and one directory.
package hostbundle

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// WorkDir is where the directory appears in the container.
const WorkDir = "/work"

const terminalType = "TERM=xterm"

// layout is what to run, and what it may see. Checkpoints store it.
type layout struct {
	Args []string `json:"-"`
	// Env holds NAME=VALUE. Nothing is taken from the host's environment.
	Env []string `json:"env,omitempty"`
	// Dir is put under the overlay at [WorkDir]. Empty leaves that empty.
	Dir      string        `json:"dir,omitempty"`
	Volumes  []specs.Mount `json:"volumes,omitempty"`
	User     specs.User    `json:"user"`
	Terminal bool          `json:"terminal,omitempty"`
	// Online adds the host's name servers and CA certificates.
	Online bool `json:"online,omitempty"`

	annotations map[string]string
}

// parseVolume reads HOST:GUEST[:ro|:rw]. A relative HOST starts at cwd.
func parseVolume(text, cwd string) (specs.Mount, error) {
	parts := strings.Split(text, ":")
	if len(parts) == 2 {
		parts = append(parts, "rw")
	}
	if len(parts) != 3 || parts[0] == "" || parts[1] == "" || parts[2] != "ro" && parts[2] != "rw" {
		return specs.Mount{}, fmt.Errorf("the volume %q is malformed; write HOST:GUEST, or HOST:GUEST:ro", text)
	}
	return specs.Mount{
		Type: "bind", Source: from(cwd, parts[0]), Destination: from(WorkDir, parts[1]),
		Options: []string{"rbind", parts[2]},
	}, nil
}

func from(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// spec returns the configuration, given the mounts that hold the toolchain.
// The profile adds the limits, and closes what is left of /proc. A stored checkpoint
// forks only while this gives it the same [checkpoint.Terms].
func (c *layout) spec(toolchain []specs.Mount) *specs.Spec {
	env := []string{"PATH=/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin", "HOME=/tmp"}
	if c.Terminal {
		env = append(env, terminalType)
	}
	// Root needs these for a directory that is another user's.
	capabilities := []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"}
	mounts := []specs.Mount{
		{Destination: "/proc", Type: "proc", Source: "proc", Options: []string{"nosuid", "noexec", "nodev"}},
		{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=755", "size=64k"}},
		{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"nosuid", "noexec", "newinstance", "ptmxmode=0666"}},
		{Destination: "/dev/shm", Type: "tmpfs", Source: "shm", Options: []string{"nosuid", "nodev", "mode=1777"}},
		{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"nosuid", "noexec", "nodev", "ro"}},
		{Destination: "/sys/fs/cgroup", Type: "cgroup", Source: "cgroup", Options: []string{"nosuid", "noexec", "nodev", "ro"}},
	}
	return &specs.Spec{
		Version:     specs.Version,
		Root:        &specs.Root{Path: rootName},
		Hostname:    hostname,
		Annotations: c.annotations,
		Process: &specs.Process{
			Args: c.Args, Env: append(env, c.Env...), Cwd: WorkDir, User: c.User, Terminal: c.Terminal,
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: append(append(mounts, toolchain...), c.Volumes...),
		Linux: &specs.Linux{
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace}, {Type: specs.NetworkNamespace}, {Type: specs.IPCNamespace},
				{Type: specs.UTSNamespace}, {Type: specs.MountNamespace}, {Type: specs.CgroupNamespace},
			},
			// As under Docker, a test's server may take any port. Nothing can connect from outside.
			Sysctl: map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"},
		},
	}
}
