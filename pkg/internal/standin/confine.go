package standin

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// SystemCalls are what a stand-in needs for its streams, its terminal and its
// journal. It can open no file.
var SystemCalls = allowlist.List{
	Calls:  "fallocate getpeername getsockname getsockopt pread64 shutdown",
	Ioctls: []uint64{unix.TIOCGWINSZ, unix.TCGETS},
}

// confine leaves the process with an empty root, a user, and [SystemCalls].
func confine(user int) error {
	return steps.InOrder(
		steps.To("enter an empty root", enterEmptyRoot),
		// These three change every thread, which unix.Setgroups does not.
		steps.To("drop groups", func() error { return syscall.Setgroups(nil) }),
		steps.To("change group", func() error { return syscall.Setgid(user) }),
		steps.To("change user", func() error { return syscall.Setuid(user) }),
		steps.To("forbid tracing", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }),
		steps.To("load the seccomp filter", SystemCalls.Load))
}

// enterEmptyRoot also protects the host from tools such as `nerdctl cp`, which
// take /proc/PID/root for the container's.
func enterEmptyRoot() error {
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
	if err := unix.Fchdir(root); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}
