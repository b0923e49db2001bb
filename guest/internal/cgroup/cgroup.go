// Package cgroup reads and shapes the guest's cgroups, which are of version 2. A
// cgroup can go away at any time, and then reads as empty.
package cgroup

import (
	"errors"
	"math"
	"os"
	"path"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

// Dir is the directory of a cgroup.
type Dir string

// Root holds all others.
const Root Dir = "/sys/fs/cgroup"

// Of returns the cgroup of a process, or "" if that is gone.
func Of(pid int) Dir {
	if _, name, ok := strings.Cut(proc.Read(pid, "cgroup"), "0::"); ok {
		return Root.Join(strings.TrimSuffix(name, "\n"))
	}
	return ""
}

// Join returns a cgroup below this one.
func (d Dir) Join(name string) Dir { return Dir(path.Join(string(d), name)) }

// Name returns the cgroup's path as the kernel gives it.
func (d Dir) Name() string { return strings.TrimPrefix(string(d), string(Root)) }

// Contains tells whether other is this cgroup, or lies below it.
func (d Dir) Contains(other Dir) bool { return strings.HasPrefix(string(other)+"/", string(d)+"/") }

// Write changes a file.
func (d Dir) Write(file, value string) error { return cgroups.WriteFile(string(d), file, value) }

// Amount reads a file of one number. It is zero for "max".
func (d Dir) Amount(file string) int64 {
	if amount, _ := fscommon.GetCgroupParamInt(string(d), file); amount != math.MaxInt64 {
		return amount
	}
	return 0
}

// Value reads from a file of "key value" lines. It is zero for a missing key.
func (d Dir) Value(file, key string) int64 {
	value, _ := fscommon.GetValueByKey(string(d), file, key)
	return int64(value)
}

// CPUTime returns what the cgroup and those below it have spent.
func (d Dir) CPUTime() time.Duration {
	return time.Duration(d.Value("cpu.stat", "usage_usec")) * time.Microsecond
}

// IsFrozen tells whether the cgroup has been told to freeze.
func (d Dir) IsFrozen() bool { return d.Amount("cgroup.freeze") != 0 }

// Processes lists the cgroup's own.
func (d Dir) Processes() []int {
	pids, _ := cgroups.GetPids(string(d))
	return pids
}

// Controllers lists those that the cgroup could pass on.
func (d Dir) Controllers() []string {
	names, _ := cgroups.ReadFile(string(d), "cgroup.controllers")
	return strings.Fields(names)
}

// Enable passes controllers on to the cgroup's children.
func (d Dir) Enable(controllers []string) error {
	if len(controllers) == 0 {
		return nil
	}
	return d.Write("cgroup.subtree_control", "+"+strings.Join(controllers, " +"))
}

// Make makes the cgroup.
func (d Dir) Make() error { return os.Mkdir(string(d), 0o755) }

// Remove tells whether the cgroup is gone. One that is in use stays.
func (d Dir) Remove() bool { return !errors.Is(unix.Rmdir(string(d)), unix.EBUSY) }

// Kill ends every process in the cgroup and below it.
func (d Dir) Kill() error { return d.Write("cgroup.kill", "1") }

// IsPopulated tells whether the cgroup or one below it has a process.
func (d Dir) IsPopulated() bool { return d.Value("cgroup.events", "populated") != 0 }

// AwaitEmpty returns when the cgroup and those below it have no process.
func (d Dir) AwaitEmpty() {
	file, err := cgroups.OpenFile(string(d), "cgroup.events", unix.O_RDONLY)
	if err != nil {
		return
	}
	defer file.Close()
	for text := make([]byte, 256); ; {
		if n, _ := file.ReadAt(text, 0); !strings.Contains(string(text[:n]), "populated 1") {
			return
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(file.Fd()), Events: unix.POLLPRI}}, -1) // The next read tells.
	}
}
