package helper

import "golang.org/x/sys/unix"

// All that each helper may do. [Policy] explains the fields. None changes an rlimit.

// Monitor runs a sandbox's VM. It confines itself only once the guest is up, and keeps
// CAP_NET_ADMIN to follow its network namespace and hold its egress rules.
var Monitor = Policy{
	Name: "csbx-monitor", Namespaces: mount | pid | network | ipc | uts, Capabilities: []int{unix.CAP_NET_ADMIN},
	Files: []Role{Listener, FileListener, Journal, Log}, Provisional: true, Env: []string{"GOMAXPROCS=2"},
	Seccomp: AllowList{
		Calls: StandIn.Seccomp.Calls + ` ftruncate pidfd_send_signal ppoll wait4 waitid
			accept4 bind connect listen recvfrom recvmsg sendmsg sendto setsockopt`,
		Families: []uint64{unix.AF_NETLINK, unix.AF_INET, unix.AF_INET6},
		Ioctls:   []uint64{unix.SIOCETHTOOL, unix.TIOCGWINSZ, unix.TCGETS},
	},
}

// StandIn relays stdio and signals for a guest process. `podman cp` takes its mount namespace
// for the container's, and entering that leads to the namespace's root, whatever the process's is.
var StandIn = Policy{
	Name: "csbx-standin", Namespaces: mount, Files: []Role{Stream, Journal, Report}, Provisional: true,
	Seccomp: AllowList{Calls: "fallocate getpeername getsockname getsockopt pread64 shutdown", Ioctls: []uint64{unix.TIOCGWINSZ, unix.TCGETS}},
}

// FileServer acts on the mounts that it is sent, for any user of the guest, and ends with the monitor.
// Without CAP_FSETID the kernel clears setuid bits on every write, without CAP_MKNOD it makes
// no devices, and without CAP_DAC_READ_SEARCH open_by_handle_at cannot reach past a mount's root.
var FileServer = Policy{
	Name: "csbx-fileserver", Namespaces: mount | pid | network | ipc | uts, User: Root,
	Capabilities: []int{unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_SETUID, unix.CAP_SETGID, unix.CAP_SETFCAP},
	Files:        []Role{Listener}, ReopensFiles: true, Env: []string{"GOMAXPROCS=2", "GOGC=50"},
	Seccomp: AllowList{Fatal: true, Calls: `accept4 getsockname ppoll recvmsg sendmsg
		fallocate fchmodat fchownat fdatasync flock fstatfs fsync ftruncate getdents64 getxattr
		inotify_add_watch inotify_init1 inotify_rm_watch linkat listxattr lseek mkdirat mknodat
		openat pread64 pwrite64 pwritev2 readlinkat removexattr renameat renameat2
		setfsgid setfsuid setresuid setxattr statx symlinkat umask unlinkat utimensat`},
}

// EgressProxy connects from the network that it is started in, and ends with the monitor.
var EgressProxy = Policy{
	Name: "csbx-egress-proxy", Namespaces: mount | pid | ipc | uts, Files: []Role{Listener}, Env: []string{"GOMAXPROCS=2", "GOMEMLIMIT=96MiB"},
	Seccomp: AllowList{Calls: "accept4 connect getpeername getsockname getsockopt setsockopt shutdown", Families: []uint64{unix.AF_INET, unix.AF_INET6}},
}

// SocketForwarder connects to its target, a Unix socket. It outlives its parent, and ends
// with its stream. A network of its own keeps it from the host's abstract sockets.
var SocketForwarder = Policy{
	Name: "csbx-socket", Namespaces: mount | pid | network | ipc | uts, User: EffectiveOwner, Files: []Role{Stream, Target}, ReopensFiles: true,
	Seccomp: AllowList{Calls: "connect getpeername getsockname getsockopt ppoll shutdown", Families: []uint64{unix.AF_UNIX}},
}

// Recorder packs the pages that Firecracker writes to its stream, a FUSE connection, for one checkpoint.
var Recorder = Policy{
	Name: "csbx-recorder", Namespaces: mount | pid | network | ipc | uts, Files: []Role{Stream, Target, Journal},
	Seccomp: AllowList{Calls: "ftruncate ppoll pwrite64"},
}

// The copiers keep the caller's mounts, so that the kernel lets them replace no mount
// point. Their stream ends with their parent, upon which they clean up and exit.
var (
	// CopyFile decodes a message, or fills its target.
	CopyFile = Policy{Name: "csbx-copy", Namespaces: pid | network | ipc | uts, Files: []Role{Stream, Target}, Env: noTimeZone}

	// CopyDirectory opens only directories and new files, so it can replace a file but
	// neither read it nor write to it. O_TMPFILE includes O_DIRECTORY.
	CopyDirectory = Policy{
		Name: "csbx-copy-dir", Namespaces: pid | network | ipc | uts, RootIsTarget: true, User: FileOwner,
		Capabilities: []int{unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER}, Files: []Role{Stream, Target}, ReopensFiles: true, Env: noTimeZone,
		Seccomp: AllowList{Calls: "fchown fchownat fstatfs linkat mkdirat renameat statx symlinkat unlinkat utimensat", Limited: []Call{
			{"openat", []Bits{{Arg: 2, Set: unix.O_DIRECTORY}, {Arg: 3, Clear: setID}}},
			{"openat", []Bits{{Arg: 2, Set: unix.O_CREAT | unix.O_EXCL, Clear: unix.O_PATH}, {Arg: 3, Clear: setID}}},
			{"fchmod", []Bits{{Arg: 1, Clear: setID}}},
		}},
	}

	// CopyCleanup reads nothing of the guest's, and removes a draft if its parent dies.
	CopyCleanup = Policy{
		Name: "csbx-copy-cleanup", Namespaces: pid | network | ipc | uts, RootIsTarget: true, User: FileOwner,
		Capabilities: []int{unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER}, Files: []Role{Target}, Env: noTimeZone, Seccomp: AllowList{Calls: "unlinkat"},
	}
)

// Warden does nothing unless its parent dies, and is then the subcommand `delete --force`.
var Warden = Policy{Name: "csbx-warden", Unconfined: true}
