// Package allowlist binds a host process of csbx to the system calls that it
// needs. No list lets it start a process, or make memory executable.
package allowlist

import (
	"fmt"
	"strings"

	seccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// runtimeCalls are what Go and the C library need for threads, memory, signals,
// timers and the descriptors that a process has.
const runtimeCalls = `
	brk clock_gettime clock_nanosleep close epoll_create1 epoll_ctl epoll_pwait eventfd2
	exit exit_group fcntl futex getpid getrandom gettid gettimeofday madvise munmap
	nanosleep read restart_syscall rseq rt_sigaction rt_sigprocmask rt_sigreturn
	sched_getaffinity sched_yield set_robust_list sigaltstack tgkill write`

// List is what a process needs beyond Go's runtime.
type List struct {
	// Calls may have any arguments. White space separates their names.
	Calls string
	// Families are those that socket may be asked for, and Ioctls the requests of ioctl.
	Families, Ioctls []uint64
	// Fatal makes any other call kill the process. Without it the call fails with
	// ENOSYS, for a process whose death by SIGSYS would be taken for the workload's.
	Fatal bool
}

type rule struct {
	call       string
	action     seccomp.ScmpAction
	conditions []seccomp.ScmpCondition
}

var absent = seccomp.ActErrno.SetReturnCode(int16(unix.ENOSYS))

func (l List) rules() (rules []rule) {
	allowIf := func(call string, arg uint, mask, want uint64) {
		condition := seccomp.ScmpCondition{Argument: arg, Op: seccomp.CompareMaskedEqual, Operand1: mask, Operand2: want}
		rules = append(rules, rule{call, seccomp.ActAllow, []seccomp.ScmpCondition{condition}})
	}
	const anInt = 1<<32 - 1 // The kernel ignores the upper half.
	allowIf("mmap", 2, unix.PROT_EXEC, 0)
	allowIf("mprotect", 2, unix.PROT_EXEC, 0)
	allowIf("clone", 0, unix.CLONE_THREAD, unix.CLONE_THREAD)
	for _, family := range l.Families {
		allowIf("socket", 0, anInt, family)
	}
	for _, request := range l.Ioctls {
		allowIf("ioctl", 1, anInt, request)
	}
	for call := range strings.FieldsSeq(runtimeCalls + " " + l.Calls) {
		rules = append(rules, rule{call, seccomp.ActAllow, nil})
	}
	if !l.Fatal {
		return rules
	}
	// A filter cannot read the flags of clone3, and the C library falls back to
	// clone. Go names its memory mappings with prctl, where it can.
	rules = append(rules, rule{"clone3", absent, nil}, rule{"prctl", absent, nil})
	if l.Ioctls == nil {
		// A logger that prints the last error asks whether stderr is a terminal.
		rules = append(rules, rule{"ioctl", absent, nil})
	}
	return rules
}

// Load sets no_new_privs, and binds every thread to the list.
func (l List) Load() error {
	otherwise := absent
	if l.Fatal {
		otherwise = seccomp.ActKillProcess
	}
	filter, err := seccomp.NewFilter(otherwise)
	if err != nil {
		return err
	}
	defer filter.Release()
	if err := filter.SetBadArchAction(seccomp.ActKillProcess); err != nil {
		return err
	}
	for _, r := range l.rules() {
		call, err := seccomp.GetSyscallFromName(r.call)
		if err == nil {
			err = filter.AddRuleConditional(call, r.action, r.conditions)
		}
		if err != nil {
			return fmt.Errorf("rule for %s: %w", r.call, err)
		}
	}
	return filter.Load()
}
