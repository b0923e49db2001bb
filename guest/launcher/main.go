// The launcher binds a process to a profile just before it becomes the
// workload: it lowers the rlimits, loads the filter and calls execve. For a
// container's first process it also stays behind as init, and for /.csbx/run
// as the waiter of a run.
//
// It runs without the Go runtime, whose threads would count against the pids
// limit, take signals meant for the command, fail under RLIMIT_AS and obey the
// image's GODEBUG. It is linked with -E main.start, and so nothing in this
// package may allocate, start a goroutine or need a package initializer.
package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

// The exit statuses of a command that did not start, as in docker run.
const (
	statusFailed        = 125
	statusNotExecutable = 126
	statusNotFound      = 127
)

func main() {
	die(statusFailed, "the launcher was linked without -E main.start; build it with make")
}

// launch is called by start with the stack as the kernel left it: the count
// of arguments, the arguments and the environment, each list ending in nil.
func launch(stack *uintptr) {
	count := int(*stack)
	args := unsafe.Slice((**byte)(unsafe.Add(unsafe.Pointer(stack), pointerSize)), count+1)
	env := (**byte)(unsafe.Add(unsafe.Pointer(&args[count]), pointerSize))
	name, args := text(args[0]), args[1:]
	if name != policy.Init && name != policy.Exec {
		// The caller is bound already, and this can only bind it further.
		run(args, env, false)
	}
	if args[0] == nil {
		die(statusFailed, usage)
	}
	closeMemory()
	if name == policy.Init {
		forkUnderInit()
	}
	if text(args[0]) == policy.Run {
		run(args[1:], env, true)
	}
	bind(policy.Exec+policy.Suffix+"\x00", 0)
	execute(text(args[0]), args, env)
}

// closeMemory keeps the workload, which has the same user, from this process's
// /proc/PID/mem. After that the shield is no longer needed.
func closeMemory() {
	must("turn off dumping", syscall.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0, 0, 0)
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	must("read the capabilities", syscall.SYS_CAPGET, address(&header), address(&sets), 0, 0)
	const word, bit = policy.Shield / 32, 1 << (policy.Shield % 32)
	sets[word].Permitted &^= bit
	sets[word].Effective &^= bit
	must("drop a capability", syscall.SYS_CAPSET, address(&header), address(&sets), 0, 0)
}

// file receives a policy file.
var file struct {
	policy.Header
	filter [unix.BPF_MAXINSNS]unix.SockFilter
}

// rlimitSet has a bit for each resource.
type rlimitSet uint16

// bind imposes the policy in the file at path, which ends in a NUL, apart from
// the rlimits to keep.
func bind(path string, keep rlimitSet) {
	fd := must("open the policy", syscall.SYS_OPENAT, 0, address(unsafe.StringData(path)), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	size := must("read the policy", syscall.SYS_READ, fd, address(&file), unsafe.Sizeof(file), 0)
	must("close the policy", syscall.SYS_CLOSE, fd, 0, 0, 0)
	if size != unsafe.Sizeof(file.Header)+uintptr(file.Length)*unix.SizeofSockFilter {
		die(statusFailed, "the policy is cut short")
	}

	for resource, ceiling := range file.Rlimits {
		if ceiling.Cur == unix.RLIM_INFINITY || keep&(1<<resource) != 0 {
			continue
		}
		var limit unix.Rlimit
		must("read a limit", syscall.SYS_PRLIMIT64, 0, uintptr(resource), 0, address(&limit))
		limit = unix.Rlimit{Cur: min(limit.Cur, ceiling.Cur), Max: min(limit.Max, ceiling.Max)}
		must("lower a limit", syscall.SYS_PRLIMIT64, 0, uintptr(resource), address(&limit), 0)
	}

	fillInIdentity(file.filter[:file.Length])
	must("set no_new_privs", syscall.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0)
	program := unix.SockFprog{Len: uint16(file.Length), Filter: &file.filter[0]}
	must("load the filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, address(&program), 0)
}

// fillInIdentity completes a filter that compares with the process's own ids,
// which the host cannot know of an exec.
func fillInIdentity(filter []unix.SockFilter) {
	for i := range filter {
		switch test := &filter[i]; {
		case test.Code != unix.BPF_JMP|unix.BPF_JEQ|unix.BPF_K:
		case test.K == policy.OwnUser:
			test.K = uint32(must("read its user", syscall.SYS_GETEUID, 0, 0, 0, 0))
		case test.K == policy.OwnGroup:
			test.K = uint32(must("read its group", syscall.SYS_GETEGID, 0, 0, 0, 0))
		}
	}
}
