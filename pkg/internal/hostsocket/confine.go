package hostsocket

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/cap"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// socketPath is the socket's name in the helper's root.
const socketPath = "/socket"

var systemCalls = allowlist.List{
	Calls:    "connect getpeername getsockname getsockopt ppoll shutdown",
	Families: []uint64{unix.AF_UNIX},
}

// identity returns the least that a socket's mode lets connect, which is who the
// server sees. So a server that anyone may ask does not take the guest for root.
func identity(socket unix.Stat_t, sandbox int) (uid, gid int) {
	switch {
	case socket.Mode&unix.S_IWOTH != 0:
		return sandbox, sandbox
	case socket.Mode&unix.S_IWGRP != 0:
		return sandbox, int(socket.Gid)
	}
	return int(socket.Uid), sandbox
}

// confine leaves the process with the socket, no capability, and few system calls.
func confine(sandbox int) error {
	var socket unix.Stat_t
	if err := unix.Fstat(mountFD, &socket); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	uid, gid := identity(socket, sandbox)
	return steps.InOrder(
		steps.To("enter its root", enterRoot),
		steps.To("drop groups", func() error { return syscall.Setgroups(nil) }),
		// The real ids stay the sandbox's, so the socket's owner cannot stop the process.
		steps.To("change group", func() error { return syscall.Setresgid(sandbox, gid, sandbox) }),
		steps.To("change user", func() error { return syscall.Setresuid(sandbox, uid, sandbox) }),
		steps.To("drop capabilities", cap.NewSet().SetProc),
		steps.To("forbid tracing", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }),
		steps.To("load the seccomp filter", systemCalls.Load))
}

func enterRoot() error {
	const (
		stage = "/proc" // any folder that is sure to exist
		inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	)
	defer unix.Close(mountFD)
	unix.Umask(0)
	return steps.InOrder(
		steps.To("part from the host's mounts", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }),
		steps.To("make it", func() error { return unix.Mount("socket", stage, "tmpfs", inert, "mode=555") }),
		steps.To("make a mount point", func() error { return unix.Mknod(stage+socketPath, unix.S_IFREG, 0) }),
		steps.To("mount the socket", func() error {
			return unix.MoveMount(mountFD, "", unix.AT_FDCWD, stage+socketPath, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}),
		// libcap finds the threads to change there. It shows only the helper.
		steps.To("make /proc", func() error { return unix.Mkdir(stage+"/proc", 0o555) }),
		steps.To("mount /proc", func() error { return unix.Mount("proc", stage+"/proc", "proc", inert, "subset=pid") }),
		steps.To("seal it", func() error {
			sealed := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE}
			return unix.MountSetattr(unix.AT_FDCWD, stage, unix.AT_RECURSIVE, &sealed)
		}),
		steps.To("pivot", func() error { return unix.PivotRoot(stage, stage) }),
		steps.To("detach the old root", func() error { return unix.Unmount("/", unix.MNT_DETACH) }),
		steps.To("leave it", func() error { return unix.Chdir("/") }))
}
