// Package sandbox starts, joins, changes, saves and destroys sandboxes. A [Sandbox]
// is one VM with its host processes, and each container in it is a [Member].
//
// A sandbox is started for its first container, and ends with it. That container
// has the monitor as its stand-in, and the VM in its cgroup on the host.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// callPatience bounds a call to the guest. It is for a guest that hangs, and
// far beyond what a slow one needs.
const callPatience = 3 * time.Minute

// Sandbox is an open sandbox. Its lock is held for all that changes the VM's size,
// its limits on the host or its egress list, or that depends on who its members are.
type Sandbox struct {
	*state.SandboxEntry
	log *Log
}

// locked runs an action on the current record of a running sandbox, under its lock.
func (s *Sandbox) locked(ctx context.Context, action func() error) error {
	return s.Locked(ctx, func() error {
		if !s.Monitor.Alive() {
			return protocol.ErrNotRunning
		}
		return action()
	})
}

// others returns the members that have not stopped, but for one. They include any
// that is being created, from the moment at which it has claimed its id.
func (s *Sandbox) others(id string) []state.Container {
	return slices.DeleteFunc(s.Root.Living(), func(c state.Container) bool { return !s.Has(&c) || c.ID == id })
}

// dial connects to one of the sandbox's sockets. All that asks anything of a
// sandbox comes this way.
func (s *Sandbox) dial(ctx context.Context, socket string) (*net.UnixConn, error) {
	if err := s.Revision.Require(protocol.FirstRevision, "all but SIGKILL, delete and report"); err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: s.Path(socket)})
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
		s.log.Debugf("connect to %s: %v", socket, err)
		return nil, protocol.ErrNotRunning
	case err != nil:
		return nil, fmt.Errorf("reach the sandbox: %w", err)
	}
	return conn, nil
}

// withMonitor runs an exchange with the monitor, which ends with the context.
func (s *Sandbox) withMonitor(ctx context.Context, exchange func(*net.UnixConn) error) error {
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
		return err
	}
	return exchange(conn)
}

func (s *Sandbox) dialFileServer(ctx context.Context) (*fileserver.Client, error) {
	conn, err := s.dial(ctx, state.FileServerSocket)
	if err != nil {
		return nil, fmt.Errorf("reach the file server: %w", err)
	}
	return fileserver.NewClient(conn), nil
}

// call makes a call to the sandbox's agent.
func call[Request, Response any](ctx context.Context, s *Sandbox, method protocol.Method[Request, Response], request Request) (none Response, _ error) {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return none, err
	}
	defer conn.Close()
	if err := protocol.Write(conn, protocol.Header{Kind: protocol.StreamRPC}); err != nil {
		return none, protocol.ErrNotRunning
	}
	return method.Call(ctx, conn, request)
}

// openStream begins a stream whose request the guest answers with a [protocol.Error].
func openStream[Request any](ctx context.Context, s *Sandbox, header protocol.Header, request Request) (*net.UnixConn, error) {
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return nil, err
	}
	var answer protocol.Error
	if err = errors.Join(conn.SetDeadline(time.Now().Add(callPatience)), protocol.Write(conn, header), protocol.Write(conn, request)); err == nil {
		answer, err = protocol.Read[protocol.Error](conn)
	}
	if err := errors.Join(err, answer.Failure(), conn.SetDeadline(time.Time{})); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
