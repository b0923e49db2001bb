package oci

import (
	"fmt"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// withExecveReason adds what execve says of a folder to the failure of a
// command that is one. Docker 20.10 and Podman give 126 only for that phrase.
// libcontainer's error has crossed a pipe as text, so this looks for itself.
func (c *Container) withExecveReason(err error, launch Launch) error {
	// A search of the PATH passes over folders.
	if len(launch.Spec.Args) == 0 || !strings.Contains(launch.Spec.Args[0], "/") {
		return err
	}
	command := launch.Spec.Args[0]
	if !path.IsAbs(command) {
		command = launch.Spec.Cwd + "/" + command
	}
	if isFolder(c.locate(command, launch.First)) {
		return fmt.Errorf("%w: %w", err, unix.EACCES)
	}
	return err
}

// locate returns a folder of the guest, and where a path of the container is in it.
func (c *Container) locate(name string, first bool) (root, rest string) {
	if !first {
		if state, err := c.inner.State(); err == nil {
			return fmt.Sprintf("/proc/%d/root", state.InitProcessPid), name
		}
	}
	// The container's mounts went with its first process.
	config := c.inner.Config()
	root, rest = config.Rootfs, name
	for _, mount := range config.Mounts {
		if below, ok := strings.CutPrefix(path.Clean(name)+"/", path.Clean(mount.Destination)+"/"); ok && mount.IsBind() {
			root, rest = mount.Source, "/"+below
		}
	}
	return root, rest
}

func isFolder(root, name string) bool {
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC
	dir, err := unix.Open(root, flags, 0)
	if err != nil {
		return false
	}
	defer unix.Close(dir)
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_IN_ROOT})
	if err == nil {
		unix.Close(fd)
	}
	return err == nil
}
