package hostsocket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
)

// serve connects each stream that the guest opens to the socket at path. A
// stream keeps its slot until the guest has closed it too.
func serve(port io.ReadWriteCloser, path string, log *logrus.Entry) error {
	session, err := protocol.HostSession(port)
	if err != nil {
		return err
	}
	var told sync.Once // Or a guest could fill the log.
	go func() {
		for slots := make(chan struct{}, protocol.MaxSocketConnections); ; {
			slots <- struct{}{}
			stream, err := session.Accept()
			if err != nil {
				return
			}
			conn, err := dial(path)
			go func() {
				defer func() { <-slots }()
				if err == nil {
					protocol.JoinSocket(conn, stream)
					return
				}
				told.Do(func() {
					log.Warnf("connect to a forwarded socket: %v; if its server was restarted, restart the container", err)
				})
				stream.Close()
				_, _ = io.Copy(io.Discard, stream)
			}()
		}
	}()
	<-session.CloseChan()
	return nil
}

// dial waits for room in the server's queue, where package net would fail.
func dial(path string) (*net.UnixConn, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(fd, &unix.SockaddrUnix{Name: path})
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return helper.UnixConn(os.NewFile(uintptr(fd), "socket"))
}
