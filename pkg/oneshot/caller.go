package oneshot

import (
	"os"
	"os/signal"
	"time"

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
	if parent == 0 {
		return // It is in another pid namespace, and cannot be watched.
	}
	watched, timeout := []unix.PollFd{}, int(time.Second.Milliseconds())
	if pidfd, err := unix.PidfdOpen(parent, 0); err == nil {
		watched, timeout = []unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, -1
	}
	go func() {
		for os.Getppid() == parent {
			_, _ = unix.Poll(watched, timeout) // However it ends, the parent is looked at again.
		}
		_ = unix.Kill(os.Getpid(), unix.SIGKILL) // It cannot fail.
	}()
}
