// Package hostsocket is the helper that forwards a guest's connections to one Unix
// socket of the host. It has that socket as a descriptor, and can reach no other.
package hostsocket

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
)

var program = helper.Register(helper.SocketForwarder, run)

// Config is what the helper is told.
type Config struct {
	// Path is the socket's, for the log.
	Path string
	// User is the sandbox's uid.
	User    int
	LogJSON bool
}

// Open returns a detached mount of the socket at path. It follows no link, so a
// path that was checked against the operator's list cannot have come to lead elsewhere.
func Open(path string) (*os.File, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	switch err := unix.Fstat(fd, &stat); {
	case err != nil:
		return nil, err
	case stat.Mode&unix.S_IFMT != unix.S_IFSOCK:
		return nil, errors.New("it is no longer a socket")
	case stat.Nlink > 1:
		return nil, errors.New("it has a second name, and so may be a socket that is not listed; remove the hard link")
	}
	mount, err := unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, os.NewSyscallError("open_tree", err)
	}
	return os.NewFile(uintptr(mount), path), nil
}

// Start returns when a forwarder has confined itself. It ends when guest, its stream, does.
// socket is from [Open]. Both stay the caller's to close.
func Start(options helper.Options, config Config, socket *os.File, guest *net.UnixConn) error {
	stream, err := guest.File()
	if err != nil {
		return err
	}
	defer stream.Close()
	options.Args = []string{config.Path}
	process, err := program.Start(options, config, helper.Files{helper.Target: {socket}, helper.Stream: {stream}})
	if err != nil {
		return err
	}
	defer process.Close()
	go func() { _ = process.Wait() }() // For a caller that outlives it.
	answer, err := protocol.Read[protocol.Error](process.Link)
	if err != nil {
		return errors.New("its forwarder died; see the host's kernel log for an OOM kill")
	}
	return answer.Failure()
}

func run(self *helper.Self, config Config) error {
	if config.LogJSON {
		logrus.SetFormatter(&logrus.JSONFormatter{})
	}
	socket := int(self.Files.One(helper.Target).Fd())
	var stat unix.Stat_t
	stream, err := helper.UnixConn(self.Files.One(helper.Stream))
	if err = errors.Join(err, os.NewSyscallError("fstat", unix.Fstat(socket, &stat))); err == nil {
		err = self.Confine(helper.Identity{Sandbox: config.User, Owner: identity(stat, config.User)})
	}
	_ = protocol.Write(self.Link, protocol.Answer(err)) // If the parent is gone, so is the stream soon.
	if self.Link.Close(); err != nil {
		return helper.Status(helper.StatusFailed)
	}
	// The working directory is that of its descriptors.
	if err := serve(stream, fmt.Sprint(socket), logrus.WithField("socket", config.Path)); err != nil {
		logrus.Warnf("stop forwarding %s: %v", config.Path, err)
	}
	return nil
}

// identity returns the least that a socket's mode lets connect, which is who the
// server sees. So a server that anyone may ask does not take the guest for root.
func identity(socket unix.Stat_t, sandbox int) helper.IDs {
	switch {
	case socket.Mode&unix.S_IWOTH != 0:
		return helper.IDs{UID: sandbox, GID: sandbox}
	case socket.Mode&unix.S_IWGRP != 0:
		return helper.IDs{UID: sandbox, GID: int(socket.Gid)}
	}
	return helper.IDs{UID: int(socket.Uid), GID: sandbox}
}
