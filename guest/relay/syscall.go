package main

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls here bypass Go's scheduler. Each ordinary system call that follows
// a pause wakes the runtime's monitor thread, which then polls some sixty times;
// on one emulated CPU that costs more than the request being relayed.

// transfer reads or writes a descriptor that does not block.
func transfer(trap uintptr, fd int, b []byte) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)))
		if errno == 0 {
			return int(n), 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// poll reports whether any of fds became ready in time. No other goroutine runs
// meanwhile.
func poll(fds []unix.PollFd, limit time.Duration) (bool, error) {
	timeout := unix.NsecToTimespec(int64(limit)) // The kernel leaves what remains in it.
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
		if errno == 0 {
			return n > 0, nil
		}
		if errno != unix.EINTR {
			return false, errno
		}
	}
}

// pollOrYield reports whether any of fds is ready, and otherwise lets another process run.
func pollOrYield(fds []unix.PollFd) bool {
	ready, _ := poll(fds, 0)
	if !ready {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
	return ready
}

// epollControl adds or removes each of fds that is not negative.
func epollControl(epoll, op uintptr, fds []unix.PollFd) error {
	for _, fd := range fds {
		if fd.Fd < 0 {
			continue
		}
		event := unix.EpollEvent{Events: uint32(fd.Events)}
		if _, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_CTL, epoll, op, uintptr(fd.Fd), uintptr(unsafe.Pointer(&event)), 0, 0); errno != 0 {
			return errno
		}
	}
	return nil
}
