// Package kernelfs names the file systems that are views of the host's kernel,
// and not files. None of them is ever shared with a guest.
package kernelfs

import "golang.org/x/sys/unix"

var names = map[int64]string{
	unix.PROC_SUPER_MAGIC: "proc", unix.SYSFS_MAGIC: "sysfs", unix.DEVPTS_SUPER_MAGIC: "devpts",
	unix.CGROUP_SUPER_MAGIC: "cgroup", unix.CGROUP2_SUPER_MAGIC: "cgroup2", unix.NSFS_MAGIC: "nsfs",
	unix.DEBUGFS_MAGIC: "debugfs", unix.TRACEFS_MAGIC: "tracefs", unix.BPF_FS_MAGIC: "bpf",
	unix.SECURITYFS_MAGIC: "securityfs", unix.SELINUX_MAGIC: "selinuxfs", unix.SMACK_MAGIC: "smackfs",
	unix.AAFS_MAGIC: "apparmorfs", unix.BINFMTFS_MAGIC: "binfmt_misc", unix.EFIVARFS_MAGIC: "efivarfs",
	unix.PSTOREFS_MAGIC: "pstore", unix.RDTGROUP_SUPER_MAGIC: "resctrl", unix.XENFS_SUPER_MAGIC: "xenfs",
	unix.BINDERFS_SUPER_MAGIC: "binder", unix.PID_FS_MAGIC: "pidfs",
	// The kernel's headers do not export these.
	0x62656570: "configfs", 0x65735543: "fusectl", 0x19800202: "mqueue", 0x6e667364: "nfsd", 0x67596969: "rpc_pipefs",
}

// Name reports whether a type from statfs is such a file system, and which.
func Name(magic int64) (name string, ok bool) {
	name, ok = names[magic]
	return name, ok
}
