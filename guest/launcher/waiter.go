package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

// waiter is the parent of a run's program, outside of the run. The agent keeps
// the limits. What the waiter does is what must be done with the caller's rights.
type waiter struct {
	agent   agent
	child   uintptr
	signals uintptr
	output  output
	report  reportFile
}

// heldSignals are passed on to the program. The rest stop the waiter with it,
// which a shell's job control needs to see.
const heldSignals = allSignals &^ (1<<(unix.SIGTSTP-1) | 1<<(unix.SIGTTIN-1) | 1<<(unix.SIGTTOU-1))

// signalAction is the kernel's struct sigaction. Its zero value is the default.
type signalAction [4]uintptr

// connect tells whether this process can be a waiter.
func (w *waiter) connect(unbound bool) (ok bool) {
	if !unbound {
		if _, errno := call(syscall.SYS_OPENAT, 0, address(unsafe.StringData(policy.NoWaiter+"\x00")), unix.O_PATH|unix.O_CLOEXEC, 0); errno == 0 {
			return false
		}
	}
	w.agent, ok = dial()
	return ok
}

// fork returns true in a child. The parent waits, and exits as the run ends. It
// returns false only if there is no room for a child that the options can spare.
func (w *waiter) fork(o *options) bool {
	w.report.create()
	if o.limitsOutput {
		w.output.makePipes()
	}
	blocked, originalMask := heldSignals, signalSet(0)
	must("block signals", syscall.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, address(&blocked), address(&originalMask), signalSetSize)
	// With SIGCHLD ignored, the program's status would be gone before the agent reads it.
	var standard, originalAction signalAction
	must("reset SIGCHLD", syscall.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), address(&standard), address(&originalAction), signalSetSize)

	// The parent sleeps until the child is the program, and so is done with the socket.
	child, errno := call(syscall.SYS_CLONE, unix.CLONE_VFORK|uintptr(unix.SIGCHLD), 0, 0, 0)
	switch {
	case errno != 0 && o.needsAgent:
		die(statusFailed, "the launcher cannot start the program: ", describe(errno))
	case errno == 0 && child != 0:
		w.child = child
		w.wait()
	}
	must("restore SIGCHLD", syscall.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), address(&originalAction), 0, signalSetSize)
	must("unblock signals", syscall.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, address(&originalMask), 0, signalSetSize)
	w.output.redirect()
	return errno == 0
}

func (w *waiter) wait() {
	switch reason, _, ok := w.agent.receive(unix.MSG_DONTWAIT); {
	case !ok:
		// The child did not live to get an answer.
		exit(w.reap())
	case message.Kind == policy.Refused:
		w.reap()
		die(statusFailed, reason)
	}
	w.output.start(message.Output)
	// So that the other ends see the program close them.
	closeFile(0)
	if w.output.count == 0 {
		closeFile(1)
	}
	held := heldSignals
	w.signals = must("wait for signals", syscall.SYS_SIGNALFD4, ^uintptr(0), address(&held), signalSetSize, unix.SFD_CLOEXEC)
	for {
		files := [4]unix.PollFd{{Fd: int32(w.agent), Events: unix.POLLIN}, {Fd: int32(w.signals), Events: unix.POLLIN}}
		w.output.want(files[2:])
		if _, errno := call(syscall.SYS_POLL, address(&files), uintptr(len(files)), ^uintptr(0), 0); errno != 0 {
			continue
		}
		if files[1].Revents != 0 {
			w.passSignal()
		}
		if files[0].Revents != 0 {
			w.hear()
		}
		w.output.advance(files[2:], w.agent)
	}
}

func (w *waiter) passSignal() {
	const fromKernel = 0x80
	var info unix.SignalfdSiginfo
	if _, errno := call(syscall.SYS_READ, w.signals, address(&info), unsafe.Sizeof(info), 0); errno != 0 {
		return
	}
	switch signal := unix.Signal(info.Signo); {
	case signal == unix.SIGCHLD, signal == unix.SIGPIPE, signal == unix.SIGXFSZ:
		// These are about this process itself.
	case info.Code == fromKernel && (signal == unix.SIGINT || signal == unix.SIGQUIT || signal == unix.SIGWINCH):
		// A terminal has sent the program its own.
	case w.output.ended && (signal == unix.SIGTERM || signal == unix.SIGHUP || signal == unix.SIGINT):
		// Only a reader that has stalled keeps this process now.
		exit(128 + int(signal))
	default:
		_, _ = call(syscall.SYS_KILL, w.child, uintptr(signal), 0, 0)
	}
}

func (w *waiter) hear() {
	line, report, ok := w.agent.receive(0)
	switch {
	case !ok:
		die(statusFailed, "the agent has ended without a result")
	case message.Kind == policy.Ended:
		w.output.ended = true
	case message.Kind == policy.Concluded:
		w.reap()
		if line != "" {
			say(line)
		}
		w.report.write(report)
		exit(int(message.Status))
	}
}

// reap returns the child's status.
func (w *waiter) reap() int {
	var status syscall.WaitStatus
	must("wait for the program", syscall.SYS_WAIT4, w.child, address(&status), 0, 0)
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// currentFolder is AT_FDCWD.
const currentFolder = ^uintptr(-unix.AT_FDCWD - 1)

// reportFile is the file that --report names, if path is set. That ends in a NUL.
type reportFile struct {
	path string
	fd   uintptr
	// isStdio says that it is the file of stdout or stderr, whose content stays.
	isStdio bool
}

// create fails before the program runs, and leaves no earlier result.
func (r *reportFile) create() {
	if r.path != "" {
		r.open(0)
		r.isStdio = sameFile(r.fd, 1) || sameFile(r.fd, 2)
		r.empty()
	}
}

func (r *reportFile) open(flags uintptr) {
	fd, errno := call(syscall.SYS_OPENAT, currentFolder, address(unsafe.StringData(r.path)), unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND|unix.O_CLOEXEC|flags, 0o666)
	r.check(errno)
	r.fd = aboveStdio(fd)
}

func (r *reportFile) empty() {
	if !r.isStdio {
		_, _ = call(syscall.SYS_FTRUNCATE, r.fd, 0, 0, 0) // A pipe has nothing to lose.
	}
}

// write replaces whatever the program has put in the file, or in its place.
func (r *reportFile) write(report []byte) {
	if r.path == "" {
		return
	}
	var named syscall.Stat_t
	_, errno := call(unix.SYS_NEWFSTATAT, currentFolder, address(unsafe.StringData(r.path)), address(&named), 0)
	if opened := statOf(r.fd); !r.isStdio && isRegular(&opened) && (errno != 0 || named.Dev != opened.Dev || named.Ino != opened.Ino) {
		_, _ = call(syscall.SYS_UNLINKAT, currentFolder, address(unsafe.StringData(r.path)), 0, 0) // If it stays, the open fails.
		r.open(unix.O_EXCL)
	}
	r.empty()
	r.check(writeAll(r.fd, report))
	_, errno = call(syscall.SYS_CLOSE, r.fd, 0, 0, 0)
	r.check(errno)
}

func (r *reportFile) check(errno syscall.Errno) {
	if errno != 0 {
		die(statusFailed, "--report ", r.path, ": ", describe(errno))
	}
}
