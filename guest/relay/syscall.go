package main

import (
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

// wait polls fds. When alone, it holds on to the processor for up to a second,
// during which no other goroutine may get to run.
func wait(fds []unix.PollFd, alone bool) error {
	if alone {
		timeout := unix.Timespec{Sec: 1}
		n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
		if errno == unix.EINTR || errno == 0 && n > 0 {
			return nil
		}
	}
	if _, err := unix.Ppoll(fds, nil, nil); err != unix.EINTR {
		return err
	}
	return nil
}
