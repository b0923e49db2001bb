package main

import (
	"errors"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

// endWithCaller kills this process when its parent ends, unless it was put in
// the background. PR_SET_PDEATHSIG would do so when a mere thread of the parent ends.
func endWithCaller() {
	// The marks of nohup, of & in a script, and of setsid or a shell's job control.
	if signal.Ignored(unix.SIGHUP) || signal.Ignored(unix.SIGINT) || unix.Getpgrp() == os.Getpid() {
		return
	}
	parent := os.Getppid()
	pidfd, err := unix.PidfdOpen(parent, 0)
	go func() {
		// A parent in another pid namespace is 0, and cannot be watched.
		for os.Getppid() == parent {
			if err != nil && !errors.Is(err, unix.EINTR) {
				return
			}
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, -1)
		}
		_ = unix.Kill(os.Getpid(), unix.SIGKILL) // It cannot fail.
	}()
}
