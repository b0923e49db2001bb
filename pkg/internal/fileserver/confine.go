package fileserver

import (
	"fmt"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/cap"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// capabilities are what it takes to act on files for any user of the guest.
// CAP_FSETID is absent so that the kernel clears setuid bits on every write,
// CAP_MKNOD so that it makes no devices, and CAP_DAC_READ_SEARCH because
// open_by_handle_at reaches past a mount's root.
var capabilities = []cap.Value{cap.CHOWN, cap.DAC_OVERRIDE, cap.FOWNER, cap.SETUID, cap.SETGID, cap.SETFCAP}

// toConfine are those that the server needs besides, until it is confined.
var toConfine = []cap.Value{cap.SYS_ADMIN, cap.SYS_CHROOT, cap.SETPCAP}

var systemCalls = allowlist.List{Fatal: true, Calls: `
	accept4 getsockname ppoll recvmsg sendmsg

	fallocate fchmodat fchownat fdatasync flock fstatfs fsync ftruncate
	getdents64 getxattr inotify_add_watch inotify_init1 inotify_rm_watch linkat
	listxattr lseek mkdirat mknodat openat pread64 pwrite64 pwritev2 readlinkat
	removexattr renameat renameat2 setfsgid setfsuid setresuid setxattr statx symlinkat
	umask unlinkat utimensat`}

// confineServer leaves the process with an empty root, its own descriptors as the
// working directory, few capabilities and few system calls.
func confineServer() error {
	if err := confine.CloseInherited(parentFD + 1); err != nil {
		return fmt.Errorf("close inherited descriptors: %w", err)
	}
	proc, descriptors, err := leaveHostRoot()
	if err != nil {
		return err
	}
	// The descriptor stays open, since closing it would dissolve the mount.
	if err := unix.Fchdir(descriptors); err != nil {
		return fmt.Errorf("enter the descriptor folder: %w", err)
	}
	if err := syscall.Setgroups(nil); err != nil {
		return fmt.Errorf("drop groups: %w", err)
	}
	// libcap finds the other threads under /proc, which the process must not
	// keep. So one thread gets a root that has it, and then ends.
	err = thread.Dispose(func() error {
		return steps.InOrder(
			steps.To("unshare the root", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter /proc", func() error { return unix.Fchdir(proc) }),
			steps.To("change root", func() error { return unix.Chroot(".") }),
			steps.To("drop capabilities", dropCapabilities))
	})
	if err != nil {
		return err
	}
	return steps.InOrder(
		steps.To("close /proc", func() error { return unix.Close(proc) }),
		steps.To("load the seccomp filter", systemCalls.Load))
}

// leaveHostRoot pivots to an empty, read-only root. It returns two detached
// mounts: a folder that holds a fresh /proc, and /proc/self/fd alone.
func leaveHostRoot() (proc, descriptors int, err error) {
	const (
		stage = "/proc" // any folder that is sure to exist
		inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
		clone = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_RECURSIVE
	)
	err = steps.InOrder(
		steps.To("make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }),
		steps.To("mount a tmpfs", func() error { return unix.Mount("tmpfs", stage, "tmpfs", inert, "") }),
		steps.To("make /proc", func() error { return unix.Mkdir(stage+"/proc", 0o500) }),
		steps.To("mount /proc", func() error { return unix.Mount("proc", stage+"/proc", "proc", inert, "subset=pid") }),
		steps.To("clone /proc", func() (err error) {
			proc, err = unix.OpenTree(unix.AT_FDCWD, stage, clone)
			return err
		}),
		steps.To("clone /proc/self/fd", func() (err error) {
			descriptors, err = unix.OpenTree(unix.AT_FDCWD, stage+"/proc/self/fd", clone)
			return err
		}),
		steps.To("mount the new root", func() error { return unix.Mount("tmpfs", stage, "tmpfs", inert|unix.MS_RDONLY, "mode=0555") }),
		steps.To("enter the new root", func() error { return unix.Chdir(stage) }),
		steps.To("pivot", func() error { return unix.PivotRoot(".", ".") }),
		steps.To("detach the old root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }))
	return proc, descriptors, err
}

// narrowBound takes from the calling thread, and so from a server that it starts,
// all that a server never needs. The server would have to stop all of its
// threads for each one.
func narrowBound() error {
	for value := range cap.MaxBits() {
		if !slices.Contains(capabilities, value) && !slices.Contains(toConfine, value) {
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(value), 0, 0, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func dropCapabilities() error {
	// The guest's kernel checks permissions, with groups that the server never
	// learns. So taking on a caller's uid must not cost CAP_DAC_OVERRIDE.
	bits := cap.SecbitNoSetUIDFixup | cap.SecbitNoSetUIDFixupLocked | cap.SecbitNoRoot | cap.SecbitNoRootLocked
	if err := bits.Set(); err != nil {
		return err
	}
	if err := cap.DropBound(toConfine...); err != nil {
		return err
	}
	set := cap.NewSet()
	for _, flag := range []cap.Flag{cap.Permitted, cap.Effective} {
		if err := set.SetFlag(flag, true, capabilities...); err != nil {
			return err
		}
	}
	return set.SetProc()
}
