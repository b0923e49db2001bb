package events

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxBatch ends a drain, so that a flood cannot keep the watcher's lock. No
// source queues more records than this.
const maxBatch = 16384

// source is a non-blocking descriptor from which the kernel's records are read.
type source struct {
	fd     int
	file   *os.File
	buffer []byte
	handle func(record []byte)
	closed bool
}

// newSource takes over fd. Whenever it is readable, handle is called with
// what a read returns, under mu. After each read the source rests for what pause
// returns, unless that is nil, and the kernel can merge records meanwhile.
func newSource(fd int, mu *sync.Mutex, pause func() time.Duration, handle func(record []byte)) *source {
	s := &source{fd: fd, file: os.NewFile(uintptr(fd), "watch"), buffer: make([]byte, 16<<10), handle: handle}
	go func() {
		conn, err := s.file.SyscallConn()
		for err == nil {
			err = conn.Read(func(uintptr) bool {
				mu.Lock()
				defer mu.Unlock()
				return s.next()
			})
			if pause != nil {
				time.Sleep(pause())
			}
		}
	}()
	return s
}

// next handles one read, and reports whether another may be waiting. The
// caller holds the lock.
func (s *source) next() bool {
	if s.closed {
		return false
	}
	n, err := unix.Read(s.fd, s.buffer)
	if err != nil {
		// The last two say that records were lost, and that more follow.
		return errors.Is(err, unix.EINTR) || errors.Is(err, unix.ENOBUFS) || errors.Is(err, unix.EPIPE)
	}
	s.handle(s.buffer[:n])
	return n > 0
}

// drain handles all that is waiting. The caller holds the lock.
func (s *source) drain() {
	for range maxBatch {
		if !s.next() {
			return
		}
	}
}

// close does not wait: the reader may be waiting for the caller's lock, and
// the kernel takes a grace period to free a notification group.
func (s *source) close() {
	s.closed = true
	go func() { _ = s.file.Close() }()
}

// listen opens a netlink socket on a multicast group, with room for a burst.
func listen(family int, group uint32) (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, family)
	if err != nil {
		return -1, err
	}
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 1<<20),
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (group - 1)}),
	); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}
