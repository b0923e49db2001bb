package helper

import (
	"errors"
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

// AllowList has the system calls that a helper needs beyond Go's runtime. None lets it
// start a process, or make memory executable.
type AllowList struct {
	// Calls may have any arguments. White space separates their names.
	Calls string
	// Families are those that socket may be asked for, and Ioctls the requests of ioctl.
	Families, Ioctls []uint64
	// Limited are further calls, which may have only some arguments.
	Limited []Call
	// Fatal makes any other call kill the process. Without it the call fails with
	// ENOSYS, for a process whose death by SIGSYS would be taken for the workload's.
	Fatal bool
}

// Call is a system call whose arguments meet all of If.
type Call struct {
	Name string
	If   []Bits
}

// Bits are those that an argument, counted from 0, must have set and clear.
type Bits struct {
	Arg        uint
	Set, Clear uint64
}

var absent = seccomp.ActErrno.SetReturnCode(int16(unix.ENOSYS))

func (l AllowList) addTo(filter *seccomp.ScmpFilter) (failures error) {
	add := func(name string, action seccomp.ScmpAction, conditions ...seccomp.ScmpCondition) {
		call, err := seccomp.GetSyscallFromName(name)
		if err == nil {
			err = filter.AddRuleConditional(call, action, conditions)
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("rule for %s: %w", name, err))
		}
	}
	allowIf := func(call string, all ...Bits) {
		var conditions []seccomp.ScmpCondition
		for _, bits := range all {
			conditions = append(conditions,
				seccomp.ScmpCondition{Argument: bits.Arg, Op: seccomp.CompareMaskedEqual, Operand1: bits.Set | bits.Clear, Operand2: bits.Set})
		}
		add(call, seccomp.ActAllow, conditions...)
	}
	const anInt = 1<<32 - 1 // The kernel ignores the upper half.
	allowIf("mmap", Bits{Arg: 2, Clear: unix.PROT_EXEC})
	allowIf("mprotect", Bits{Arg: 2, Clear: unix.PROT_EXEC})
	allowIf("clone", Bits{Arg: 0, Set: unix.CLONE_THREAD})
	for _, family := range l.Families {
		allowIf("socket", Bits{Arg: 0, Set: family, Clear: anInt &^ family})
	}
	for _, request := range l.Ioctls {
		allowIf("ioctl", Bits{Arg: 1, Set: request, Clear: anInt &^ request})
	}
	for _, call := range l.Limited {
		allowIf(call.Name, call.If...)
	}
	for call := range strings.FieldsSeq(runtimeCalls + " " + l.Calls) {
		add(call, seccomp.ActAllow)
	}
	if l.Fatal {
		add("clone3", absent) // A filter cannot read its flags, and the C library falls back to clone.
		add("prctl", absent)  // Go names its memory mappings with it, where it can.
		if l.Ioctls == nil {
			add("ioctl", absent) // A logger that prints the last error asks whether stderr is a terminal.
		}
	}
	return failures
}

// Load sets no_new_privs, and binds every thread to the list.
func (l AllowList) Load() error {
	otherwise := absent
	if l.Fatal {
		otherwise = seccomp.ActKillProcess
	}
	filter, err := seccomp.NewFilter(otherwise)
	if err != nil {
		return err
	}
	defer filter.Release()
	if err := errors.Join(filter.SetBadArchAction(seccomp.ActKillProcess), l.addTo(filter)); err != nil {
		return err
	}
	return filter.Load()
}
