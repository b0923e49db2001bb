package daemon

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs2"
)

const cgroupMount = "/sys/fs/cgroup"

// cgroupTree is a host's part of each cgroup hierarchy. It lies below the
// test's own cgroup where it can, so that the test's limits bind the engines too.
type cgroupTree struct {
	// roots become the root of the host's cgroup namespace.
	roots []string
	// leaves hold the commands that the test runs.
	leaves []string
}

func newCgroupTree(name string) (cgroupTree, error) {
	var tree cgroupTree
	parents, err := cgroupParents()
	if err != nil {
		return tree, err
	}
	for _, parent := range parents {
		root := filepath.Join(parent, name)
		leaf := filepath.Join(root, "init.scope") // A systemd that starts here takes root for its own.
		tree.roots, tree.leaves = append(tree.roots, root), append(tree.leaves, leaf)
		if err := errors.Join(makeRoot(root), makeCgroup(leaf)); err != nil {
			return tree, err
		}
	}
	return tree, nil
}

func cgroupParents() ([]string, error) {
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	if cgroups.IsCgroup2UnifiedMode() {
		// The test's cgroup has processes, so it cannot hand controllers down.
		return []string{filepath.Join(cgroupMount, filepath.Dir(own[""]))}, nil
	}
	mounts, err := cgroups.GetCgroupMounts(false)
	if err != nil {
		return nil, err
	}
	var parents []string
	for _, mount := range mounts {
		controller := mount.Subsystems[0]
		path, ok := own[controller]
		if !ok {
			path = own["name="+controller]
		}
		parents = append(parents, filepath.Join(mount.Mountpoint, strings.TrimPrefix(path, mount.Root)))
	}
	if cgroups.IsCgroup2HybridMode() {
		parents = append(parents, filepath.Join(cgroupMount, "unified", own[""]))
	}
	return parents, nil
}

// makeRoot gives the cgroup every controller, as runc does a container's. systemd
// hands down only those that its units use.
func makeRoot(path string) error {
	if cgroups.IsCgroup2UnifiedMode() {
		return fs2.CreateCgroupPath(path, &cgroups.Cgroup{Resources: &cgroups.Resources{}})
	}
	return makeCgroup(path)
}

func makeCgroup(path string) error {
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	// A v1 cpuset starts empty, and then admits no process.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		inherited, err := os.ReadFile(filepath.Join(path, "..", name))
		if err != nil || cgroups.IsCgroup2UnifiedMode() {
			continue
		}
		if err := os.WriteFile(filepath.Join(path, name), inherited, 0); err != nil {
			return err
		}
	}
	return nil
}

// delegate moves the processes out of the roots, which on v2 lets those hand
// their controllers down to the engines.
func (c cgroupTree) delegate(pids ...int) error {
	for _, leaf := range c.leaves {
		for _, pid := range pids {
			if err := os.WriteFile(filepath.Join(leaf, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
				return err
			}
		}
	}
	if !cgroups.IsCgroup2UnifiedMode() {
		return nil
	}
	controllers, err := os.ReadFile(filepath.Join(c.roots[0], "cgroup.controllers"))
	if err != nil {
		return err
	}
	enable := "+" + strings.Join(strings.Fields(string(controllers)), " +")
	return os.WriteFile(filepath.Join(c.roots[0], "cgroup.subtree_control"), []byte(enable), 0)
}

// all lists the tree's cgroups, parents first.
func (c cgroupTree) all() []string {
	var paths []string
	for _, root := range c.roots {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				paths = append(paths, path)
			}
			return nil // A cgroup may vanish meanwhile.
		})
	}
	return paths
}

// thaw lets paused containers die: on v1 a frozen process survives SIGKILL.
func (c cgroupTree) thaw() {
	for _, path := range c.all() {
		_ = os.WriteFile(filepath.Join(path, "freezer.state"), []byte("THAWED"), 0) // Only one hierarchy has it.
	}
}

func (c cgroupTree) remove() error {
	var errs []error
	for _, path := range slices.Backward(c.all()) {
		errs = append(errs, cgroups.RemovePath(path))
	}
	return errors.Join(errs...)
}
