package protocol

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// RaiseKernelLimits gives the guest's kernel at least these limits. It answers
// with those that the kernel refused.
const RaiseKernelLimits Method[KernelLimits, Warnings] = "RaiseKernelLimits"

// SysctlDir is where a kernel has its settings.
const SysctlDir = "/proc/sys"

// KernelLimits has the values of sysctls, by their paths below [SysctlDir].
type KernelLimits map[string]uint64

// kernelLimits are in no namespace, so operators raise them on the host for their
// containers' sake. Each is a count or a size for which more is never stricter,
// and grants nothing but the guest's own memory.
var kernelLimits = []string{
	"vm/max_map_count",
	"fs/inotify/max_user_watches", "fs/inotify/max_user_instances", "fs/inotify/max_queued_events",
	"fs/fanotify/max_user_marks", "fs/fanotify/max_user_groups", "fs/fanotify/max_queued_events",
	"fs/epoll/max_user_watches", "fs/aio-max-nr", "fs/nr_open", "fs/file-max", "fs/mount-max",
	"fs/pipe-max-size", "fs/pipe-user-pages-soft",
	"kernel/pid_max", "kernel/threads-max", "kernel/pty/max",
	"kernel/keys/maxkeys", "kernel/keys/maxbytes", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
	"net/core/rmem_max", "net/core/wmem_max",
}

// ReadKernelLimits returns the limits of the kernel whose settings are in dir.
// It leaves out those that this kernel does not have.
func ReadKernelLimits(dir string) KernelLimits {
	limits := KernelLimits{}
	for _, name := range kernelLimits {
		text, _ := os.ReadFile(filepath.Join(dir, name)) // No text is no number.
		if value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			limits[name] = value
		}
	}
	return limits
}
