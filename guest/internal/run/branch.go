package run

import (
	"errors"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
)

const (
	runPrefix = "csbx-run-"
	// leaf takes the processes of a cgroup that gets children.
	leaf = "csbx-main"
	// delegatedLeaf is named so that a systemd in it takes the parent for its own.
	delegatedLeaf = "init.scope"
	// vacatePatience bounds the chase after processes that fork while they are moved.
	vacatePatience = 10 * time.Second
)

// branch is a run's cgroup, which can get children.
type branch struct {
	cgroup.Dir
	// divided says that it has the controllers to pass on.
	divided bool
	// leaf is the child that its processes had to move to for that, if any.
	leaf string
}

// grow makes a child.
func (b *branch) grow(name string) (cgroup.Dir, error) {
	if !b.divided {
		// pids is there only so that the kernel says whose fork it refused.
		needed := slices.DeleteFunc(b.Controllers(), func(name string) bool { return name != "memory" && name != "pids" })
		if err := b.divide(leaf, needed); err != nil {
			return "", err
		}
	}
	return b.Join(name), b.Join(name).Make()
}

// divide passes the controllers on. The kernel allows that only in a cgroup
// with no processes of its own, so those move to a leaf.
func (b *branch) divide(leaf string, controllers []string) error {
	for deadline := time.Now().Add(vacatePatience); ; time.Sleep(time.Millisecond) {
		for _, pid := range b.Processes() {
			if b.leaf == "" {
				if err := b.Join(leaf).Make(); err != nil {
					return err
				}
				b.leaf = leaf
			}
			_ = b.Join(leaf).Write("cgroup.procs", strconv.Itoa(pid)) // It may have ended.
		}
		if err := b.Enable(controllers); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			b.divided = err == nil
			return err
		}
	}
}

// removeCgroup tells whether a run's cgroup is gone. One that is in use stays.
func removeCgroup(dir cgroup.Dir) bool { return dir.Join(leaf).Remove() && dir.Remove() }
