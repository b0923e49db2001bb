// Package fileserver runs the confined process that shares host files with one
// sandbox, and talks to it. docs/internals/file-server.md describes the whole.
package fileserver

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Server is a file server process, as its parent sees it. The link carries the
// guest's streams to it, and notes for the log back. It exits when the link closes.
type Server struct {
	process *helper.Process
	wait    func() error
}

// Launch does not wait for the server to confine itself. control is a listening Unix
// stream socket for Clients, and stays the caller's to close. user is a uid of the
// sandbox's own, for the limits of inotify.
func Launch(options helper.Options, control *os.File, user int) (*Server, error) {
	process, err := program.Start(options, user, helper.Files{helper.Listener: {control}})
	if err != nil {
		return nil, err
	}
	return &Server{process: process, wait: sync.OnceValue(func() error {
		logNotes(process)
		if err := process.Wait(); err != nil {
			return fmt.Errorf("the file server %w", err)
		}
		return nil
	})}, nil
}

// logNotes returns when the server has ended, or has sent anything else. It reads no descriptors.
func logNotes(server *helper.Process) {
	defer server.Close()
	for count := 1; ; count++ {
		note, err := protocol.Read[string](server.Link)
		if err != nil {
			return
		}
		if count <= passthrough.MaxNotes {
			logrus.Warn(note)
		}
	}
}

// Attach hands the server the guest's stream, or the next one of a guest that has
// detached. The caller closes its own copy.
func (s *Server) Attach(stream *os.File) error {
	raw, err := stream.SyscallConn()
	if err == nil {
		var sendErr error
		err = raw.Control(func(fd uintptr) {
			// Room for whole replies lets the server read on while the VMM copies.
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, fileshare.MaxPayload)
			sendErr = helper.Send(s.process.Link, protocol.Empty{}, int(fd))
		})
		err = errors.Join(err, sendErr)
	}
	if err != nil {
		return fmt.Errorf("attach the file server to the guest: %w", err)
	}
	return nil
}

// Wait logs the server's notes until it has exited. It returns nil if that was because
// the guest closed the stream, and otherwise an error with the server's last words.
func (s *Server) Wait() error { return s.wait() }
