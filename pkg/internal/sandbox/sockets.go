package sandbox

import (
	"context"
	"errors"
	"os"
	"os/exec"

	"github.com/csbx/csbx/pkg/internal/hostsocket"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// forwardSocket starts the helper for a socket that the guest has made.
func (s *Sandbox) forwardSocket(ctx context.Context, index int, path string) error {
	mount, err := hostsocket.Open(path)
	if err != nil {
		return err
	}
	defer mount.Close()
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	// The answer is read here, so the helper must not have the stream until then.
	if err := ask(conn, protocol.Header{Kind: protocol.StreamSocket, Process: s.entry.ProcessID}, index); err != nil {
		return err
	}
	stream, err := conn.File()
	if err != nil {
		return err
	}
	defer stream.Close()
	return s.startSocketHelper(path, hostsocket.Files{Mount: mount, Stream: stream})
}

func (s *Sandbox) startSocketHelper(path string, files hostsocket.Files) (err error) {
	log := s.log.file
	if log == nil {
		if log, err = s.entry.OpenLog(); err != nil {
			return err
		}
		defer log.Close()
	}
	var status *os.File
	if status, files.Status, err = os.Pipe(); err != nil {
		return err
	}
	defer status.Close()
	defer files.Status.Close()
	cmd, err := hostsocket.Command(hostsocket.Config{Path: path, User: s.entry.User, LogJSON: s.log.json}, files)
	if err != nil {
		return err
	}
	cmd.Stderr = log
	pid, err := s.spawn(cmd, StandIn{Start: (*exec.Cmd).Start}, "")
	if cmd.Process == nil {
		return err
	}
	files.Status.Close()
	if err == nil {
		err = errors.Join(s.joinCgroup(pid), hostsocket.AwaitConfined(status))
	}
	if err != nil {
		_ = cmd.Process.Kill()
	}
	go func() { _ = cmd.Wait() }() // For a caller that outlives it.
	return err
}
