package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// acceptFunc waits for the host on one port. It works once: afterwards
// nothing listens, so a workload finds no way to the agent or the relay.
type acceptFunc func() (*os.File, error)

func listen(transport protocol.Transport, port protocol.Port) (acceptFunc, error) {
	switch transport {
	case protocol.TransportVsock:
		return listenVsock(port)
	case protocol.TransportSerial:
		return openSerial(port)
	default:
		return nil, fmt.Errorf("the kernel argument %s names the unknown transport %q", protocol.TransportVariable, transport)
	}
}

func listenVsock(port protocol.Port) (acceptFunc, error) {
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: uint32(port)})
	}
	if err == nil {
		err = unix.Listen(listener, 1)
	}
	if err != nil {
		return nil, fmt.Errorf("listen on vsock port %d: %w", port, err)
	}
	return func() (*os.File, error) {
		defer unix.Close(listener)
		for {
			fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			if errors.Is(err, unix.EINTR) {
				continue
			}
			if err != nil {
				return nil, fmt.Errorf("accept on vsock port %d: %w", port, err)
			}
			return os.NewFile(uintptr(fd), "vsock"), nil
		}
	}, nil
}

// openSerial opens a virtio-serial port, which only one process can have open.
// The driver learns of its ports, and then that the host is there, from
// messages that come some time after it loads; it has no event for either.
func openSerial(port protocol.Port) (acceptFunc, error) {
	const interval, patience = 2 * time.Millisecond, time.Minute
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(interval) {
		paths, _ := filepath.Glob(fmt.Sprintf("/dev/vport*p%d", port))
		if len(paths) == 0 {
			continue
		}
		fd, err := unix.Open(paths[0], unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		state := []unix.PollFd{{Fd: int32(fd)}}
		if _, err := unix.Poll(state, 0); err != nil || state[0].Revents&unix.POLLHUP != 0 {
			unix.Close(fd)
			continue
		}
		return func() (*os.File, error) { return os.NewFile(uintptr(fd), paths[0]), nil }, nil
	}
	return nil, fmt.Errorf("virtio-serial port %d did not appear", port)
}
