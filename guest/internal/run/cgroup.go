package run

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	runPrefix  = "csbx-run-"
	// leaf takes the processes of a cgroup that gets children.
	leaf = "csbx-main"
	// delegatedLeaf is named so that a systemd in it takes the parent for its own.
	delegatedLeaf = "init.scope"
	// controllers has pids only so that the kernel says whose fork it refused.
	controllers = "+memory +pids"
	// vacatePatience bounds the chase after processes that fork while they are moved.
	vacatePatience = 10 * time.Second
)

// cgroup is the folder of a cgroup.
type cgroup string

// cgroupOf returns the cgroup of a process, or the root if it is gone.
func cgroupOf(pid int) cgroup {
	_, path, _ := strings.Cut(readFile(fmt.Sprintf("/proc/%d/cgroup", pid)), "0::")
	return cgroup(cgroupRoot + strings.TrimSuffix(path, "\n"))
}

func (c cgroup) contains(other cgroup) bool {
	return strings.HasPrefix(string(other)+"/", string(c)+"/")
}

func (c cgroup) path(name string) string { return string(c) + "/" + name }

func (c cgroup) write(name, value string) error { return writeFile(c.path(name), value) }

// amount reads a file of one number. It is zero for "max".
func (c cgroup) amount(name string) int64 {
	n, _ := strconv.ParseInt(strings.TrimSpace(readFile(c.path(name))), 10, 64)
	return n
}

// value reads from a file of "key value" lines. It is zero for a missing key.
func (c cgroup) value(name, key string) int64 {
	for line := range strings.Lines(readFile(c.path(name))) {
		if text, ok := strings.CutPrefix(line, key+" "); ok {
			n, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
			return n
		}
	}
	return 0
}

func (c cgroup) cpuTime() time.Duration {
	return time.Duration(c.value("cpu.stat", "usage_usec")) * time.Microsecond
}

func (c cgroup) isPopulated() bool { return c.value("cgroup.events", "populated") != 0 }

// awaitEmpty returns when the cgroup and those below it have no process.
func (c cgroup) awaitEmpty() {
	fd, err := unix.Open(c.path("cgroup.events"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return // It is gone, and so it was empty.
	}
	defer unix.Close(fd)
	for events := make([]byte, 256); ; {
		if n, err := unix.Pread(fd, events, 0); err != nil || strings.Contains(string(events[:n]), "populated 0") {
			return
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, -1) // The next read tells.
	}
}

// remove tells whether the cgroup is gone. One that is in use stays.
func (c cgroup) remove() bool {
	err := unix.Rmdir(string(c))
	if errors.Is(err, unix.EBUSY) && unix.Rmdir(c.path(leaf)) == nil {
		err = unix.Rmdir(string(c))
	}
	return !errors.Is(err, unix.EBUSY)
}

// branch is a cgroup that can get children.
type branch struct {
	cgroup
	// divided says that it has the controllers to pass on.
	divided bool
	// leaf is the child that its processes had to move to for that, if any.
	leaf string
}

// grow makes a child.
func (b *branch) grow(name string) (cgroup, error) {
	if !b.divided {
		if err := b.divide(leaf, controllers); err != nil {
			return "", err
		}
	}
	return cgroup(b.path(name)), os.Mkdir(b.path(name), 0o755)
}

// divide passes the controllers on. The kernel allows that only in a cgroup
// with no processes of its own, so those move to a leaf.
func (b *branch) divide(leaf, controllers string) error {
	for deadline := time.Now().Add(vacatePatience); ; time.Sleep(time.Millisecond) {
		for pid := range strings.FieldsSeq(readFile(b.path("cgroup.procs"))) {
			if b.leaf == "" {
				if err := os.Mkdir(b.path(leaf), 0o755); err != nil {
					return err
				}
				b.leaf = leaf
			}
			_ = writeFile(b.path(leaf+"/cgroup.procs"), pid) // It may have ended.
		}
		if err := b.write("cgroup.subtree_control", controllers); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			b.divided = err == nil
			return err
		}
	}
}

// readFile returns a file of the kernel's, or "" if its object is gone. It and
// writeFile make a third of the system calls that package os would.
func readFile(path string) string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text strings.Builder
	for chunk := [1024]byte{}; ; {
		n, _ := unix.Read(fd, chunk[:])
		if n <= 0 {
			return text.String()
		}
		text.Write(chunk[:n])
	}
}

func writeFile(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		// A write to memory.max gives up at any signal, as the Go runtime sends.
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Write(fd, []byte(value))
		}
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}
