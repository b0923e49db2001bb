package fileserver

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
)

// Main is the body of the process that Start runs. It returns nil when the
// guest or the parent has gone. The caller prints any error to stderr and exits.
func Main() error { return serve(passthrough.HostLimits) }

func serve(chooseLimits func() (passthrough.Limits, error)) error {
	if os.Getpid() != 1 {
		return errors.New("the file server is internal to the runtime and cannot be run by hand")
	}
	limits, err := chooseLimits()
	if err != nil {
		return err
	}
	if limits.WatchUser, err = strconv.Atoi(os.Getenv(userVariable)); err != nil {
		return fmt.Errorf("read %s: %w", userVariable, err)
	}
	control := os.NewFile(controlFD, "control")
	listener, err := net.FileListener(control)
	if err != nil {
		return fmt.Errorf("take over the control socket: %w", err)
	}
	_ = control.Close()
	if err := confineServer(); err != nil {
		return fmt.Errorf("confine the file server: %w", err)
	}
	server := passthrough.New(".", limits, func(line string) { fmt.Println(notePrefix + line) })

	result := make(chan error, 3)
	go func() { result <- serveControl(listener.(*net.UnixListener), server) }()
	go func() {
		var serving sync.Mutex
		for stream, ok := receiveStream(); ok; stream, ok = receiveStream() {
			go func() {
				serving.Lock()
				defer serving.Unlock()
				if err := server.Serve(stream); !errors.Is(err, passthrough.ErrDetached) {
					result <- err
				}
			}()
		}
		result <- nil
	}()
	go growDescriptorTable()
	return <-result
}

func receiveStream() (fd int, ok bool) {
	oob := make([]byte, unix.CmsgSpace(4))
	for {
		_, oobn, _, _, err := unix.Recvmsg(parentFD, make([]byte, 1), oob, unix.MSG_CMSG_CLOEXEC)
		if err != unix.EINTR {
			if fds := receivedFDs(oob[:max(oobn, 0)]); len(fds) > 0 {
				return fds[0], true
			}
			return -1, false
		}
	}
}

// growDescriptorTable pays once, while the guest starts, for what would stall a
// request at every doubling: a threaded process waits for an RCU grace period.
func growDescriptorTable() {
	if fd, err := unix.FcntlInt(parentFD, unix.F_DUPFD_CLOEXEC, 8191); err == nil {
		_ = unix.Close(fd)
	}
}
