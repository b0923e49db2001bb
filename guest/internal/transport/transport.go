// Package transport has the guest's ends of its two streams to the host, over vsock or
// virtio-serial.
package transport

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// Ports are the guest's ends of its two streams.
type Ports struct{ Control, Files Port }

// Port is the end of one.
type Port interface {
	// listen prepares for one Accept. Afterwards nothing listens, so a workload
	// finds no way to the agent or the relay.
	listen() error
	// Accept waits for the host. The caller closes the stream.
	Accept() (*os.File, error)
}

// Open opens the ports, and listens.
func Open(transport protocol.Transport) (Ports, error) {
	var p Ports
	switch transport {
	case protocol.TransportVsock:
		p = Ports{&vsockPort{number: protocol.PortControl}, &vsockPort{number: protocol.PortFiles}}
	case protocol.TransportSerial:
		control, controlErr := openSerial(protocol.PortControl)
		files, filesErr := openSerial(protocol.PortFiles)
		if err := errors.Join(controlErr, filesErr); err != nil {
			return p, err
		}
		p = Ports{control, files}
	default:
		return p, fmt.Errorf("the kernel argument %s names the unknown transport %q", protocol.TransportVariable, transport)
	}
	return p, p.Listen()
}

// Listen prepares for the next host.
func (p Ports) Listen() error { return errors.Join(p.Control.listen(), p.Files.listen()) }

type vsockPort struct {
	number   protocol.Port
	listener int
}

func (p *vsockPort) listen() (err error) {
	p.listener, err = unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Bind(p.listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: uint32(p.number)})
	}
	if err == nil {
		err = unix.Listen(p.listener, 1)
	}
	if err != nil {
		return fmt.Errorf("listen on vsock port %d: %w", p.number, err)
	}
	return nil
}

func (p *vsockPort) Accept() (*os.File, error) {
	defer unix.Close(p.listener)
	for {
		fd, _, err := unix.Accept4(p.listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("accept on vsock port %d: %w", p.number, err)
		}
		return os.NewFile(uintptr(fd), "vsock"), nil
	}
}

// serialPort is a descriptor that stays open, and serves one host after another.
type serialPort int

func (serialPort) listen() error { return nil }

func (p serialPort) Accept() (*os.File, error) {
	fd, err := unix.FcntlInt(uintptr(p), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return os.NewFile(uintptr(fd), "virtio-serial"), nil
}

// openSerial opens a virtio-serial port, which only one process can have open.
// The driver learns of its ports, and then that the host is there, from
// messages that come some time after it loads; it has no event for either.
func openSerial(port protocol.Port) (serialPort, error) {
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
		return serialPort(fd), nil
	}
	return -1, fmt.Errorf("virtio-serial port %d did not appear", port)
}
