package monitor

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/cap"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/standin"
)

// systemCalls are a stand-in's, and those for its helpers, its own socket,
// netlink, name queries and forwarded ports.
var systemCalls = allowlist.List{
	Calls: standin.SystemCalls.Calls + `
		pidfd_send_signal wait4 waitid
		accept4 bind connect listen recvfrom recvmsg sendmsg sendto setsockopt`,
	Families: []uint64{unix.AF_NETLINK, unix.AF_INET, unix.AF_INET6},
	Ioctls:   append([]uint64{unix.SIOCETHTOOL}, standin.SystemCalls.Ioctls...),
}

// dropPrivilege leaves the monitor with an empty root, a user of its own, few
// system calls, and CAP_NET_ADMIN, to follow its network namespace and keep its
// egress rules.
func dropPrivilege(workDir string, user int) error {
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	root := filepath.Join(workDir, "empty")
	keep := cap.NewSet()
	for _, step := range []func() error{
		func() error { return os.Mkdir(root, 0o555) },
		func() error { return unix.Mount("empty", root, "tmpfs", inert, "mode=555") },
		func() error { return os.Chdir(root) },
		// libcap finds the threads to change there. It shows only the monitor.
		func() error { return os.Mkdir("proc", 0o555) },
		func() error {
			return unix.Mount("proc", "proc", "proc", inert|unix.MS_RDONLY, "subset=pid,hidepid=invisible")
		},
		// `podman cp` takes this root for the container's, and must fail.
		func() error { return unix.Mount("", ".", "", unix.MS_REMOUNT|unix.MS_RDONLY|inert, "") },
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return cap.SetGroups(user) },
		func() error { return cap.SetUID(user) },
		func() error { return keep.SetFlag(cap.Permitted, true, cap.NET_ADMIN) },
		func() error { return keep.SetFlag(cap.Effective, true, cap.NET_ADMIN) },
		keep.SetProc,
		systemCalls.Load,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
