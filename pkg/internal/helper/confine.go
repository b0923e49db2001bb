package helper

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/steps"
)

const (
	// stage is a directory that is sure to exist, on which to put mounts together.
	stage = "/proc"
	// detach makes a copy of a mount that no path leads out of. It lasts as long as its descriptor.
	detach = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC
)

// Confine leaves every thread with what the helper's policy says, and no_new_privs.
func (s *Self) Confine(id Identity) error {
	p, proc := s.policy, -1
	var list []steps.Step
	add := func(wanted bool, action string, run func() error) {
		if wanted {
			list = append(list, steps.To(action, run))
		}
	}
	add(p.ReopensFiles, "mount its descriptors", func() error {
		dir, err := unix.OpenTree(unix.AT_FDCWD, "/proc/self/fd", detach)
		s.Descriptors = os.NewFile(uintptr(dir), "descriptors")
		return err
	})
	add(p.Namespaces&mount != 0, "make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	add(p.needsLibcap(), "mount a /proc", func() (err error) {
		proc, err = rootWithProc()
		return err
	})
	add(true, "enter its root", s.enterRoot)
	add(true, "give up root", func() error { return p.become(id, proc) })
	add(p.ReopensFiles, "enter its descriptors", func() error { return s.Descriptors.Chdir() })
	add(true, "forbid tracing", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) })
	add(true, "load the seccomp filter", p.Seccomp.Load)
	if err := steps.InOrder(list...); err != nil {
		return fmt.Errorf("confine %s: %w", p.Name, err)
	}
	return nil
}

// enterRoot also leaves a helper that has a mount namespace with no other mount.
func (s *Self) enterRoot() (err error) {
	root := s.Files.One(Target)
	if !s.policy.RootIsTarget {
		if root, err = emptyRoot(); err != nil {
			return err
		}
		defer root.Close()
	}
	if s.policy.Namespaces&mount == 0 {
		return chroot(int(root.Fd()))
	}
	return steps.InOrder(
		steps.To("attach it", func() error {
			return unix.MoveMount(int(root.Fd()), "", unix.AT_FDCWD, stage, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}),
		steps.To("fchdir", root.Chdir),
		steps.To("pivot", func() error { return unix.PivotRoot(".", ".") }),
		steps.To("detach the old root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }))
}

func chroot(dir int) error {
	if err := unix.Fchdir(dir); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

// emptyRoot is read-only, also because `podman cp` and `nerdctl cp` take /proc/PID/root
// of a stand-in for the container's, and must fail unless package mirror replaces it.
func emptyRoot() (*os.File, error) {
	tmpfs, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(tmpfs)
	if err = unix.FsconfigSetString(tmpfs, "mode", "555"); err == nil {
		err = unix.FsconfigCreate(tmpfs)
	}
	if err != nil {
		return nil, os.NewSyscallError("fsconfig", err)
	}
	root, err := unix.Fsmount(tmpfs, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(root), "root"), nil
}

// rootWithProc returns a detached directory that holds only the /proc of this pid namespace.
func rootWithProc() (dir int, err error) {
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err = steps.InOrder(
		steps.To("mount a tmpfs", func() error { return unix.Mount("tmpfs", stage, "tmpfs", inert, "") }),
		steps.To("make a mount point", func() error { return unix.Mkdir(stage+"/proc", 0o555) }),
		steps.To("mount it", func() error { return unix.Mount("proc", stage+"/proc", "proc", inert, "subset=pid") }),
		steps.To("copy both", func() (err error) {
			dir, err = unix.OpenTree(unix.AT_FDCWD, stage, detach|unix.AT_RECURSIVE)
			return err
		}))
	return dir, err
}
