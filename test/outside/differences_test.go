package outside

import "github.com/csbx/csbx/test/internal/known"

// A bats test is named "FILE: TITLE".

// batsLeftOut are run on neither runtime, since namespaces do not contain them.
var batsLeftOut = known.List{
	"it can bind the machine's /proc or /sys into the container": {
		"create: runc create [shared pidns + rootless]",
		"delete: runc delete [host pidns + init gone]",
		"delete: runc delete --force [host pidns + init gone]",
		"kill: kill KILL [host pidns]",
		"kill: kill KILL [host pidns + init gone]",
		"start_hello: runc run [rootless with host pidns]",
		"userns: userns join external namespaces [wrong userns owner]",
	},
	"it opens the machine's kernel log, disk or SysRq trigger": {
		"dev: runc run/update [device cgroup deny]",
		"dev: runc run [device cgroup allow rw char device]",
		"dev: runc run [device cgroup allow rm block device]",
		"no_pivot: runc run --no-pivot must not expose bare /proc",
		"update: update devices [minimal transition rules]",
	},
	"it tunes the machine's block devices": {
		"cgroups: runc run (per-device io weight for bfq)",
		"cgroups: runc run (per-device multiple iops via unified)",
		"update: update per-device iops/bps values",
	},
	"it can load the dummy driver, which adds a link to the machine, and needs what csbx refuses": {
		"checkpoint: *",
		"netdev: *",
		"userns: userns with network interface",
		"userns: userns with network interface renamed",
	},
	"it clones a repository from the web": {
		"spec: spec validator",
	},
}

var batsDifferences = known.List{
	// It looks in from the host.
	"it reads the host's cgroup, which holds the VM's limits and not the container's": {
		"cgroups: runc run (pids.limit=-1 means unlimited)",
		"cgroups: runc run (pids.limit=0 means 1)",
		"run: runc run --keep (check cgroup exists)",
		"update: cpu burst",
		"update: set cpu quota with no period",
		"update: update cgroup cpu limits",
		"update: update cgroup v1/v2 common limits",
		"update: update cpu period in a pod cgroup with pod limit set",
		"update: update cpu quota with no previous period/quota set",
		"update: update pids.limit",
	},
	"it takes the host's cgroup v1 for the container's, and the guest has v2": {
		"cgroups: runc exec (cgroup v1+hybrid joins correct cgroup)",
		"cgroups: runc run (cgroup v1 + unified resources should fail)",
		"delete: runc delete --force in cgroupv1 with subcgroups",
		"exec: runc exec --cgroup sub-cgroups [v1]",
		"pidfd-socket: runc exec [ --pidfd-socket ] [cgroups_v1] ",
		"userns: userns with bind mount before a cgroupfs mount",
	},
	"it looks into the pid from the host, and that is a stand-in": {
		"create: runc create[detect fd leak as comprehensively as possible]",
		"hooks_so: runc run (hooks library tests)",
		"scheduler: scheduler is applied",
	},
	"it wants the host's device number for a file": {
		"mounts: runc run [bind mount through a dangling symlink component]",
		"mounts: runc run [bind mount through a trailing dangling symlink]",
	},
	"it wants the guest's mount to show the atime flags or the master of the host's": {
		"mounts_propagation_unsafe: runc run [rootfsPropagation slave]",
		"mounts_sshfs: runc run [mount(8)-like behaviour: --bind with no options]",
		"mounts_sshfs: runc run [ro,noexec bind mount of a nosuid,noatime fuse sshfs mount]",
		"mounts_sshfs: runc run [dev,exec,suid,atime bind mount of a nodev,nosuid,noexec,noatime fuse sshfs mount]",
		"mounts_sshfs: runc run [bind mount {no,rel,strict}atime semantics]",
	},

	// It needs what docs/reference/runc-differences.md refuses.
	"it needs an id-mapped mount": {
		"idmap: *",
		"mounts: runc run [mount order, container idmap source]",
		"mounts: runc run [mount order, container idmap source] (userns)",
	},
	"it needs a seccomp listener": {
		"seccomp-notify: runc exec [seccomp] (SCMP_ACT_NOTIFY noNewPrivileges false)",
		"seccomp-notify: runc exec [seccomp] (SCMP_ACT_NOTIFY noNewPrivileges true)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY error chmod)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY important syscalls noNewPrivileges false)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY important syscalls noNewPrivileges true)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY kill seccompagent)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY no seccompagent)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY noNewPrivileges false)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY noNewPrivileges true)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY startContainer hook)",
		"seccomp-notify: runc run [seccomp] (SCMP_ACT_NOTIFY write)",
		"seccomp-notify: runc run [seccomp] (ignore listener path if no notify act)",
	},
	"it joins a namespace of another sandbox": {
		"kill: kill KILL [shared pidns]",
		"userns: userns join other container userns",
		"userns: userns join other container userns [bind-mounted nsfd]",
	},
	"it passes descriptors of the host": {
		"exec: runc exec --preserve-fds",
	},
	"it updates a quota to more CPUs than the VM has": {
		"update: update cgroup cpu.idle",
	},

	// It wants runc's own words.
	"it wants runc's debug text": {
		"cpu_affinity: runc exec [CPU affinity, initial and final set from config.json]",
		"cpu_affinity: runc exec [CPU affinity, initial and final set from process.json]",
		"cpu_affinity: runc exec [CPU affinity, only initial set from process.json]",
		"debug: global --debug",
		"debug: global --debug to --log",
		"debug: global --debug to --log --log-format 'json'",
		"debug: global --debug to --log --log-format 'text'",
		"exec: runc --debug --log exec",
		"exec: runc --debug exec",
		"run: runc run [/proc/self/exe clone]",
		"seccomp: runc run [seccomp] (SECCOMP_FILTER_FLAG_*)",
	},
	"it wants runc's name, or its words for an error": {
		"help: runc -h",
		"help: runc foo -h",
		"version: runc version",
	},

	// csbx differs on purpose.
	"it wants to write to a read-only mount, or below one, and csbx keeps those read-only": {
		"mounts_recursive: runc run [rbind,ro mount is read-only but not recursively]",
		"mounts_sshfs: runc run [implied-rw bind mount of a ro fuse sshfs mount]",
		"mounts_sshfs: runc run [explicit-rw bind mount of a ro fuse sshfs mount]",
		"mounts_sshfs: runc run [mount(8)-unlike behaviour: --bind with clearing flag]",
	},
	"it wants list to refuse a --root that create has yet to make, which runc 1.1 does not either": {
		"list: list with non-existent root fails",
	},
}

var pjdfstestDifferences = known.List{
	"it makes a device node, which the file server never does on the host":    {"*::block", "*::char"},
	"it skips itself where the C library knows no limit on links, as on FUSE": {"link::link_count_max"},
}

var stressLeftOut = known.List{
	"it goes through the machine's /proc, and not the folder under test": {"procfs"},
	"stress-ng says that it may hang the machine":                        {"bind-mount"},
}

var stressDifferences = known.List{
	"it skips itself, as FUSE has no map of a file's extents": {"fiemap"},
}
