package monitor

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/cap"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// systemCalls are a stand-in's, and those for its helpers, its own socket,
// stdio, netlink, name queries, forwarded ports and the files of a snapshot.
var systemCalls = allowlist.List{
	Calls: standin.SystemCalls.Calls + `
		ftruncate pidfd_send_signal ppoll wait4 waitid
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
	return steps.InOrder(
		steps.To("make the new root", func() error { return os.Mkdir(root, 0o555) }),
		steps.To("mount it", func() error { return unix.Mount("empty", root, "tmpfs", inert, "mode=555") }),
		steps.To("enter it", func() error { return os.Chdir(root) }),
		// libcap finds the threads to change there. It shows only the monitor.
		steps.To("make /proc", func() error { return os.Mkdir("proc", 0o555) }),
		steps.To("mount /proc", func() error {
			return unix.Mount("proc", "proc", "proc", inert|unix.MS_RDONLY, "subset=pid,hidepid=invisible")
		}),
		// `podman cp` takes this root for the container's, and must fail.
		steps.To("make the root read-only", func() error { return unix.Mount("", ".", "", unix.MS_REMOUNT|unix.MS_RDONLY|inert, "") }),
		steps.To("pivot", func() error { return unix.PivotRoot(".", ".") }),
		steps.To("detach the old root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }),
		steps.To("change group", func() error { return cap.SetGroups(user) }),
		steps.To("change user", func() error { return cap.SetUID(user) }),
		steps.To("drop capabilities", keepOnlyNetAdmin),
		steps.To("load the seccomp filter", systemCalls.Load))
}

func keepOnlyNetAdmin() error {
	keep, err := cap.FromText("cap_net_admin=ep")
	if err != nil {
		return err
	}
	return keep.SetProc()
}
