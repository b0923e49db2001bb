package bundle

import (
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	sharedMemoryDir = "/dev/shm"
	messageQueueDir = "/dev/mqueue"
	// leastHostSharedMemory is for a host whose own /dev/shm is small, as in a
	// container. Only what is stored there counts towards the memory limit.
	leastHostSharedMemory = 2 << 30
)

// splitIPC gives a container that asks for the host's IPC namespace one of its
// own. Most who ask want only a large /dev/shm, which splitBind sees to.
func (p *splitter) splitIPC() error {
	linux := p.Guest.Linux
	path, joins := p.Namespaces[specs.IPCNamespace]
	lacks := !slices.ContainsFunc(linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == specs.IPCNamespace })
	if lacks {
		linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.IPCNamespace})
	}
	if lacks || joins && p.host.IsOwnNamespace(path) {
		delete(p.Namespaces, specs.IPCNamespace)
		p.Notes = append(p.Notes, "the host's IPC namespace (--ipc host, hostIPC) cannot be used in a VM; the container gets a private one")
	}
	// Whoever joins such a container, as those of a hostIPC pod do, gets the same binds.
	p.sharesIPC = lacks || joins
	for i, mount := range p.Guest.Mounts {
		if p.sharesIPC && isBind(&mount) && bindsItself(mount.Source, mount.Destination, messageQueueDir) {
			p.Guest.Mounts[i] = specs.Mount{Destination: messageQueueDir, Type: "mqueue", Source: "mqueue", Options: []string{"nosuid", "noexec", "nodev"}}
		}
	}
	return nil
}

// bindsItself tells whether a bind shows the host's dir at the same path.
func bindsItself(source, destination, dir string) bool {
	return filepath.Clean(source) == dir && filepath.Clean(destination) == dir
}
