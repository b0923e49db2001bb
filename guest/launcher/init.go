package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

// signalSet is the kernel's sigset_t.
type signalSet uint64

const (
	allSignals    = ^signalSet(0)
	signalSetSize = unsafe.Sizeof(allSignals)
)

// forkUnderInit returns in a child, which has the session, the terminal and
// the signal mask that this process had. The parent becomes its init. As PID 1
// the command would ignore SIGXCPU, and abort would end in SIGSEGV.
func forkUnderInit() {
	blocked, original := allSignals, signalSet(0)
	must("block signals", syscall.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, address(&blocked), address(&original), signalSetSize)
	terminal := releaseTerminal()

	// The child waits for the pipe to close, which says that init is bound.
	var gate [2]int32
	must("make a pipe", syscall.SYS_PIPE2, address(&gate), unix.O_CLOEXEC, 0, 0)
	if child := must("start the command", syscall.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0); child != 0 {
		bind(policy.Init+policy.Suffix+"\x00", 0)
		// Stdio too, so that the other end sees the command close it.
		for _, fd := range [...]int32{0, 1, 2, gate[0], gate[1]} {
			_, _ = call(syscall.SYS_CLOSE, uintptr(fd), 0, 0, 0)
		}
		supervise(child)
	}
	must("close a pipe", syscall.SYS_CLOSE, uintptr(gate[1]), 0, 0, 0)
	must("wait for init", syscall.SYS_READ, uintptr(gate[0]), address(&blocked), 1, 0)
	must("start a session", syscall.SYS_SETSID, 0, 0, 0, 0)
	if terminal {
		must("take the terminal", syscall.SYS_IOCTL, 0, unix.TIOCSCTTY, 0, 0)
	}
	must("unblock signals", syscall.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, address(&original), 0, signalSetSize)
}

// releaseTerminal gives up the controlling terminal, if stdin is that.
func releaseTerminal() bool {
	var group int32
	if _, errno := call(syscall.SYS_IOCTL, 0, unix.TIOCGPGRP, address(&group), 0); errno != 0 {
		return false
	}
	must("release the terminal", syscall.SYS_IOCTL, 0, unix.TIOCNOTTY, 0, 0)
	// That has sent a hang-up, which is not for the command.
	hangUp := signalSet(1<<(unix.SIGHUP-1) | 1<<(unix.SIGCONT-1))
	var now unix.Timespec
	for {
		if _, errno := call(syscall.SYS_RT_SIGTIMEDWAIT, address(&hangUp), 0, address(&now), signalSetSize); errno != 0 {
			return true
		}
	}
}

// supervise passes signals on to the child and reaps orphans, and exits as the
// child does.
func supervise(child uintptr) {
	wanted := allSignals
	for {
		signal, errno := call(syscall.SYS_RT_SIGTIMEDWAIT, address(&wanted), 0, 0, signalSetSize)
		switch {
		case errno != 0:
		case signal == uintptr(unix.SIGCHLD):
			reap(child)
		default:
			_, _ = call(syscall.SYS_KILL, child, signal, 0, 0)
		}
	}
}

func reap(child uintptr) {
	const anyChild = ^uintptr(0)
	for {
		var status syscall.WaitStatus
		pid, errno := call(syscall.SYS_WAIT4, anyChild, address(&status), unix.WNOHANG|unix.WALL, 0)
		switch {
		case errno != 0 || pid == 0:
			return
		case pid != child:
		case status.Signaled():
			exit(128 + int(status.Signal()))
		case status.Exited():
			exit(status.ExitStatus())
		}
	}
}
