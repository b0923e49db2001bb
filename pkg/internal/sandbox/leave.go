package sandbox

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// releasePatience is short, since containerd gives a whole deletion 5 s.
const releasePatience = time.Second

// Stop kills the workload in the guest, so that its output and its writes
// still arrive. If the guest does not oblige in time, it kills the stand-in.
func (s *Sandbox) Stop(ctx context.Context, all bool, patience time.Duration) error {
	if s.entry.Status != specs.StateCreating && s.entry.StandIn.Alive() {
		deadline := time.Now().Add(patience)
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		if _, err := Call(ctx, s, protocol.Kill, protocol.KillRequest{Container: s.ID(), Signal: int(unix.SIGKILL), All: all}); err != nil {
			s.log.Debugf("kill %s in its guest: %v", s.entry.ID, err)
		}
		s.entry.StandIn.AwaitExit(time.Until(deadline))
	}
	return s.entry.StandIn.Kill()
}

// Leave removes whatever the container has in its sandbox. If it owns the VM,
// that destroys the sandbox.
func (s *Sandbox) Leave() error {
	if err := s.entry.StandIn.Kill(); err != nil {
		return err
	}
	if s.entry.Removed() {
		return s.leaveLate()
	}
	err := s.removeCgroup()
	if s.entry.ReportDir != "" {
		err = errors.Join(err, report.DiscardDraft(s.ReportKey()))
	}
	switch {
	case s.entry.VM != nil:
		return errors.Join(err, s.destroy())
	case s.entry.VMOwner != "":
		return errors.Join(err, s.releaseExports())
	}
	return err
}

// leaveLate is for a container that was deleted by force while this process was
// suspended. It removes what this process has made since, and spares what may
// be a later container's by now.
func (s *Sandbox) leaveLate() (err error) {
	if s.entry.VMOwner != "" {
		err = s.releaseExports()
	}
	if _, idErr := os.Lstat(s.entry.Dir()); idErr == nil || s.entry.Cgroup.Dirs == nil {
		return err
	}
	if pids, pidsErr := s.PIDs(); pidsErr == nil && len(pids) == 0 {
		err = errors.Join(err, s.removeCgroup())
	}
	return errors.Join(err, report.DiscardDraft(s.ReportKey()))
}

// destroy removes what a monitor that was killed could not.
func (s *Sandbox) destroy() error {
	vm := s.entry.VM
	for _, path := range []string{vm.DiskPath, vm.SpoolPath} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if vm.UnpackedDir != "" {
		checkpoint.Sweep(vm.UnpackedDir)
	}
	if vm.NetworkNamespace == "" {
		return nil
	}
	return network.Cleanup(vm.NetworkNamespace)
}

// releaseExports takes a member's files from the sandbox that outlives it.
func (s *Sandbox) releaseExports() error {
	ctx, cancel := context.WithTimeout(context.Background(), releasePatience)
	defer cancel()
	files, err := s.dialFileServer(ctx)
	if errors.Is(err, protocol.ErrNotRunning) {
		return nil // The sandbox has ended, and its exports with it.
	} else if err != nil {
		return err
	}
	defer files.Close()
	switch err := files.Release(ctx, string(s.entry.ProcessID)); {
	case errors.Is(err, context.DeadlineExceeded):
		return nil // The request waits in the socket until the server gets to it.
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE), errors.Is(err, io.EOF):
		return nil // The sandbox is ending, which may be why this member has.
	default:
		return err
	}
}
