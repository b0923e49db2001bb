package bundle

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Host is all that planning asks of the host, so that it can stay pure.
type Host struct {
	Name string
	// Inspect describes the file that a path leads to.
	Inspect func(path string) (Source, error)
	// HasDevice tells whether a driver answers to a device number.
	HasDevice func(block bool, major, minor int64) bool
	// IsOwnNamespace tells whether a path is one of the host's namespaces.
	IsOwnNamespace func(path string) bool
}

// Source describes the source of a mount.
type Source struct {
	// Type is the S_IFMT part of the mode.
	Type         uint32
	Major, Minor int64
	// Permissions are the low nine bits of the mode.
	UID, GID, Permissions uint32
	// Device is that of the file system that holds the file.
	Device uint64
	// Identity is the same for all paths of one file.
	Identity string
	// FileSystem, Flags and Capacity are the statfs type, flags and size.
	FileSystem, Flags, Capacity int64
}

// LocalHost describes the host that this process runs on.
func LocalHost() Host {
	name, _ := os.Hostname() // With none, the guest keeps its own.
	return Host{Name: name, Inspect: inspect, HasDevice: hasDevice, IsOwnNamespace: isOwnNamespace}
}

func inspect(path string) (Source, error) {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	if err := unix.Stat(path, &stat); err != nil {
		return Source{}, err
	}
	if err := unix.Statfs(path, &fs); err != nil {
		return Source{}, err
	}
	return Source{
		Type:  stat.Mode & unix.S_IFMT,
		Major: int64(unix.Major(stat.Rdev)), Minor: int64(unix.Minor(stat.Rdev)),
		UID: stat.Uid, GID: stat.Gid, Permissions: stat.Mode & 0o777, Device: stat.Dev,
		Identity:   fmt.Sprintf("%x-%x", stat.Dev, stat.Ino),
		FileSystem: fs.Type, Flags: fs.Flags, Capacity: int64(fs.Blocks) * fs.Bsize,
	}, nil
}

func hasDevice(block bool, major, minor int64) bool {
	class := "char"
	if block {
		class = "block"
	}
	_, err := os.Lstat(fmt.Sprintf("/sys/dev/%s/%d:%d", class, major, minor))
	return err == nil
}

func isOwnNamespace(path string) bool {
	for _, name := range []string{"net", "pid", "ipc"} {
		if SameFile(path, filepath.Join("/proc/self/ns", name)) {
			return true
		}
	}
	return false
}

// SameFile tells whether two paths lead to one file, or one namespace.
func SameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}
