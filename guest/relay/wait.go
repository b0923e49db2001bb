package main

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// holdTime covers the gaps within a burst of requests, for which parking costs too much.
const holdTime = 5 * time.Millisecond

// waiter waits for descriptors in Go's own poller. That is the one way to wait
// which lets the runtime's monitor thread fall asleep, and does not wake it.
type waiter struct {
	epoll uintptr
	conn  syscall.RawConn
}

func newWaiter() (*waiter, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(fd, true) // or Go does not watch it
	}
	if err != nil {
		return nil, err
	}
	conn, err := os.NewFile(uintptr(fd), "epoll").SyscallConn()
	return &waiter{epoll: uintptr(fd), conn: conn}, err
}

// hold reports whether one of fds has become ready. If no other goroutine needs to run,
// it keeps the processor for up to holdTime.
func (r *relay) hold(fds []unix.PollFd) (ready bool, err error) {
	due := r.replyDue
	r.replyDue = false
	if runningQueues.Load() > 0 {
		runtime.Gosched() // or a stream of requests keeps the others from running
		return false, nil
	}
	// A CPU that goes idle leaves the VM, and takes an interrupt to come back.
	if due && r.spinner.Spin(func() bool { return pollOrYield(fds) }) {
		return true, nil
	}
	return poll(fds, holdTime)
}

// park returns when one of fds is ready.
func (w *waiter) park(fds []unix.PollFd) error {
	if err := epollControl(w.epoll, unix.EPOLL_CTL_ADD, fds); err != nil {
		return err
	}
	var pollErr error
	err := w.conn.Read(func(uintptr) (ready bool) {
		ready, pollErr = poll(fds, 0)
		return ready || pollErr != nil
	})
	return errors.Join(err, pollErr, epollControl(w.epoll, unix.EPOLL_CTL_DEL, fds))
}
