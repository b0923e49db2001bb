package router

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// stream is a socket that does not block. It waits in its own thread: Go's poller would add
// a switch between threads to each request.
type stream struct {
	fd int
	// The reader owns the rest. drained says that its last read has emptied the socket.
	drained bool
	spinner fileshare.Spinner
}

func (s *stream) Read(b []byte) (int, error) {
	for {
		if s.drained && !s.spinner.Spin(s.readable) {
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

func (s *stream) readable() bool {
	ready, _ := s.poll(unix.POLLIN, &unix.Timespec{})
	return ready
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
