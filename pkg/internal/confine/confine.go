// Package confine has the steps by which a helper process gives up what it
// inherited from the runtime, before it loads its seccomp filter.
package confine

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/steps"
)

// CloseInherited closes the descriptors from first on that the caller's program
// left open across exec. Go's own are all close-on-exec. It needs /proc.
func CloseInherited(first int) error {
	open, err := os.ReadDir("/proc/self/fd")
	for _, file := range open {
		fd, _ := strconv.Atoi(file.Name()) // There are only numbers.
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && fd >= first && flags&unix.FD_CLOEXEC == 0 {
			unix.Close(fd)
		}
	}
	return err
}

// EnterRoot makes a directory the root and the working directory.
func EnterRoot(dir int) error {
	if err := unix.Fchdir(dir); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

// EnterEmptyRoot enters a new one that is read-only. It needs no mount namespace.
func EnterEmptyRoot() error {
	tmpfs, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(tmpfs)
	if err := unix.FsconfigCreate(tmpfs); err != nil {
		return os.NewSyscallError("fsconfig", err)
	}
	root, err := unix.Fsmount(tmpfs, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY)
	if err != nil {
		return os.NewSyscallError("fsmount", err)
	}
	defer unix.Close(root)
	return EnterRoot(root)
}

// IDs are a user and a group.
type IDs struct{ UID, GID int }

// Become gives every thread a user other than root, the group of the same number
// and no other, and so no capabilities.
func Become(user int) error {
	if user == 0 {
		return errors.New("a helper cannot run as root")
	}
	return steps.InOrder(
		// These three change every thread, which unix.Setgroups does not.
		steps.To("drop groups", func() error { return syscall.Setgroups(nil) }),
		steps.To("change group", func() error { return syscall.Setgid(user) }),
		steps.To("change user", func() error { return syscall.Setuid(user) }),
		steps.To("forbid tracing", forbidTracing))
}

func forbidTracing() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }

// BecomeWriter is [Become], but it locks the calling goroutine to its thread, which
// then acts on the files of its working directory as owner, and has these
// capabilities. No other thread has any.
func BecomeWriter(user int, owner IDs, capabilities ...int) error {
	runtime.LockOSThread()
	return steps.InOrder(
		steps.To("keep capabilities", func() error { return unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0) }),
		steps.To("become the user", func() error { return Become(user) }),
		steps.To("take the owner's ids", func() error { return takeFileIDs(owner, capabilities) }),
		steps.To("drop capabilities", func() error { return setCapabilities(capabilities...) }),
		steps.To("forbid tracing", forbidTracing))
}

func takeFileIDs(owner IDs, keep []int) error {
	if err := setCapabilities(append(keep, unix.CAP_SETUID, unix.CAP_SETGID)...); err != nil {
		return err
	}
	// A FUSE mount without allow_other admits only the ids of who made it, which are
	// root's if the runtime could open it. The raw calls change only this thread.
	if errors.Is(unix.Fstatat(unix.AT_FDCWD, "", &unix.Stat_t{}, unix.AT_EMPTY_PATH), unix.EACCES) {
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESGID, 0, 0, 0)
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, 0, 0, 0)
	}
	// These calls tell of no failure, but return the id that was in force.
	_, _ = unix.Setfsgid(owner.GID), unix.Setfsuid(owner.UID)
	gid, _ := unix.SetfsgidRetGid(owner.GID)
	uid, _ := unix.SetfsuidRetUid(owner.UID)
	if (IDs{uid, gid}) != owner {
		return errors.New("the kernel refuses them")
	}
	return nil
}

// setCapabilities changes only the calling thread, and takes numbers below 32.
func setCapabilities(capabilities ...int) error {
	var sets [2]unix.CapUserData
	for _, capability := range capabilities {
		sets[0].Permitted |= 1 << capability
	}
	sets[0].Effective = sets[0].Permitted
	return os.NewSyscallError("capset", unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]))
}
