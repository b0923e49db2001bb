package router

import (
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// spinTime is how long the next request is looked for before the thread sleeps. To wake it
	// takes about as long, and a program that is busy with files asks again sooner.
	spinTime = 100 * time.Microsecond
	// Spinning goes on while more than two in three succeed. Otherwise it is tried once in so many waits.
	maxCredit, spinAgainAfter = 16, 64
)

// stream is a socket that does not block. It waits in its own thread: Go's poller would add
// a switch between threads to each request.
type stream struct {
	fd int
	// The reader owns the rest. drained says that its last read has emptied the socket.
	drained       bool
	credit, waits int
}

func (s *stream) Read(b []byte) (int, error) {
	for {
		if s.drained && !s.spin() {
			if _, err := s.poll(unix.POLLIN, nil); err != nil {
				return 0, err
			}
		}
		n, err := unix.Read(s.fd, b)
		switch s.drained = n < len(b); {
		case err == unix.EAGAIN || err == unix.EINTR:
		case err != nil:
			return 0, err
		case n == 0:
			return 0, io.EOF
		default:
			return n, nil
		}
	}
}

// spin reports whether the socket has become readable.
func (s *stream) spin() bool {
	if s.waits++; s.credit <= 0 && s.waits%spinAgainAfter != 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if ready, _ := s.poll(unix.POLLIN, &unix.Timespec{}); ready {
			s.credit = min(s.credit+1, maxCredit)
			return true
		}
	}
	s.credit = max(s.credit-2, 0)
	return false
}

func (s *stream) poll(events int16, timeout *unix.Timespec) (ready bool, err error) {
	n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(s.fd), Events: events}}, timeout, nil)
	if err == unix.EINTR {
		return false, nil
	}
	return n > 0, err
}

// write gives up on a stream that fails. That has hung up, which Serve sees.
func (s *stream) write(b []byte) {
	for len(b) > 0 {
		n, err := unix.SendmsgN(s.fd, b, nil, nil, unix.MSG_NOSIGNAL)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			_, err = s.poll(unix.POLLOUT, nil)
		}
		if err != nil {
			return
		}
		b = b[max(n, 0):]
	}
}
