package fileserver

import (
	"fmt"
	"strings"

	seccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// allowedCalls may be made with any arguments.
const allowedCalls = runtimeCalls + streamCalls + fileCalls

const (
	// What Go and the C library need for threads, memory, signals and timers.
	runtimeCalls = `
		brk clock_gettime clock_nanosleep epoll_create1 epoll_ctl epoll_pwait eventfd2
		exit exit_group futex getpid getrandom gettid gettimeofday madvise munmap
		nanosleep restart_syscall rseq rt_sigaction rt_sigprocmask rt_sigreturn
		sched_getaffinity sched_yield set_robust_list sigaltstack tgkill`
	streamCalls = `
		accept4 close getsockname ppoll read recvmsg sendmsg write`
	fileCalls = `
		fallocate fchmodat fchownat fcntl fdatasync flock fstatfs fsync ftruncate
		getdents64 getxattr inotify_add_watch inotify_init1 inotify_rm_watch linkat
		listxattr lseek mkdirat mknodat openat pread64 pwrite64 pwritev2 readlinkat
		removexattr renameat renameat2 setfsgid setfsuid setxattr statx symlinkat
		umask unlinkat utimensat`
)

// loadFilter sets no_new_privs and binds every thread to the allow-list.
func loadFilter() error {
	filter, err := seccomp.NewFilter(seccomp.ActKillProcess)
	if err != nil {
		return err
	}
	defer filter.Release()
	if err := filter.SetBadArchAction(seccomp.ActKillProcess); err != nil {
		return err
	}

	type rule struct {
		name       string
		action     seccomp.ScmpAction
		conditions []seccomp.ScmpCondition
	}
	masked := func(arg uint, mask, want uint64) []seccomp.ScmpCondition {
		return []seccomp.ScmpCondition{{Argument: arg, Op: seccomp.CompareMaskedEqual, Operand1: mask, Operand2: want}}
	}
	absent := seccomp.ActErrno.SetReturnCode(int16(unix.ENOSYS))
	rules := []rule{
		{"mmap", seccomp.ActAllow, masked(2, unix.PROT_EXEC, 0)},
		{"mprotect", seccomp.ActAllow, masked(2, unix.PROT_EXEC, 0)},
		{"clone", seccomp.ActAllow, masked(0, unix.CLONE_THREAD, unix.CLONE_THREAD)},
		// A filter cannot read its flags; the C library falls back to clone.
		{"clone3", absent, nil},
		// Go names its memory mappings where it can.
		{"prctl", absent, nil},
		// A logger that prints the last error asks whether stderr is a terminal.
		{"ioctl", absent, nil},
	}
	for name := range strings.FieldsSeq(allowedCalls) {
		rules = append(rules, rule{name, seccomp.ActAllow, nil})
	}
	for _, r := range rules {
		call, err := seccomp.GetSyscallFromName(r.name)
		if err == nil {
			err = filter.AddRuleConditional(call, r.action, r.conditions)
		}
		if err != nil {
			return fmt.Errorf("rule for %s: %w", r.name, err)
		}
	}
	return filter.Load()
}
