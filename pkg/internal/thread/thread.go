// Package thread runs work that changes its thread for good, as joining a
// namespace or changing the root directory does.
package thread

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Dispose runs work on a thread that is gone by the time it returns.
func Dispose(work func() error) error {
	var tid int
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// Go never ends the main thread. Occupy it, so that work gets another.
			defer runtime.UnlockOSThread()
			result <- Dispose(work)
			return
		}
		tid = unix.Gettid()
		result <- work()
	}()
	err := <-result
	for tid != 0 && unix.Tgkill(unix.Getpid(), tid, 0) == nil {
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil) // A thread's end has no event.
	}
	return err
}
