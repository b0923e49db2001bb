package sandbox

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// releasePatience is short, since containerd gives a whole deletion 5 s.
const releasePatience = time.Second

// Stop kills the workload in the guest, so that its output and its writes
// still arrive. If the guest does not oblige in time, it kills the stand-in.
func (m *Member) Stop(ctx context.Context, all bool, patience time.Duration) error {
	if m.entry.Status != specs.StateCreating && m.entry.StandIn.Alive() {
		deadline := time.Now().Add(patience)
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		err := m.Signal(ctx, unix.SIGKILL, all)
		if err != nil {
			m.log.Debugf("kill %s in its guest: %v", m.entry.ID, err)
		}
		if !errors.Is(err, protocol.ErrUnsupported) {
			m.entry.StandIn.AwaitExit(time.Until(deadline))
		}
	}
	return m.entry.StandIn.Kill()
}

// Leave removes whatever the container has on the host and in its sandbox. For the
// first container, that destroys the sandbox. It takes no lock of the sandbox's,
// whose holder may be suspended.
func (m *Member) Leave() error {
	if err := m.entry.StandIn.Kill(); err != nil {
		return err
	}
	if m.isFirst() {
		return errors.Join(m.leaveHost(), m.destroySandbox())
	}
	return errors.Join(m.leaveHost(), m.releaseExports())
}

// leaveHost removes the cgroup and the draft of the report. If the container was deleted
// by force while this process was suspended, it spares what may be a later container's.
func (m *Member) leaveHost() error {
	late := m.entry.Removed()
	if _, err := os.Lstat(m.entry.Name()); late && err == nil || m.entry.ReportDir == "" {
		return nil
	}
	discardErr := report.DiscardDraft(m.ReportKey())
	if m.entry.Cgroup.Dirs == nil {
		return discardErr // No cgroup was made, and its path may be malformed.
	}
	c, err := m.cgroup()
	if err == nil && (!late || c.checkUnused() == nil) {
		err = c.remove(m.entry.User)
	}
	return errors.Join(err, discardErr)
}

// destroySandbox removes what a monitor that was killed could not.
func (m *Member) destroySandbox() error {
	s, err := m.entry.OpenSandbox()
	if err != nil {
		return err
	}
	defer s.Close()
	if err := s.Salvage(); err != nil {
		return err
	}
	for _, path := range []string{s.DiskPath, s.SpoolPath, spoolDir(&s.Sandbox)} {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	if s.UnpackedDir != "" {
		checkpoint.Sweep(s.UnpackedDir)
	}
	if s.NetworkNamespace == "" || s.Removed() {
		return nil
	}
	return network.Cleanup(s.NetworkNamespace)
}

// releaseExports takes a member's files from the sandbox that outlives it.
func (m *Member) releaseExports() error {
	ctx, cancel := context.WithTimeout(context.Background(), releasePatience)
	defer cancel()
	var files *fileserver.Client
	s, err := m.open()
	if err == nil {
		defer s.Close()
		files, err = s.dialFileServer(ctx)
	}
	if errors.Is(err, protocol.ErrNotRunning) || errors.Is(err, protocol.ErrUnsupported) || errors.Is(err, state.ErrDamaged) {
		return nil // The exports end with the sandbox.
	} else if err != nil {
		return err
	}
	defer files.Close()
	switch err := files.Release(ctx, string(m.entry.ProcessID)); {
	case errors.Is(err, context.DeadlineExceeded):
		return nil // The request waits in the socket until the server gets to it.
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE), errors.Is(err, io.EOF):
		return nil // The sandbox is ending, which may be why this member has.
	default:
		return err
	}
}
