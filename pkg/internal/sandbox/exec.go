package sandbox

import (
	"context"
	"fmt"
	"net"
	"os/exec"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// StandIn describes the host's process for a guest process.
type StandIn struct {
	standin.Config
	Files standin.Files
	// MergedOutput says that its stdout and stderr are one file.
	MergedOutput bool
	// Start gives the command its stdio, and starts it.
	Start func(*exec.Cmd) error
}

func (s StandIn) attachment() protocol.Attachment {
	return protocol.Attachment{Process: s.Process, MergedOutput: s.MergedOutput, BareNewlines: s.BareNewlines}
}

func (s *Sandbox) launch(ctx context.Context, standIn StandIn) standin.Launch {
	return standin.Launch{
		Config: standIn.Config, User: s.User, Files: standIn.Files,
		Dial: func() (*net.UnixConn, error) { return s.dial(ctx, state.MonitorSocket) },
	}
}

func (m *Member) helperOptions(start func(*exec.Cmd) error, adopt func(pid int) error) helper.Options {
	return helper.Options{Start: start, Adopt: adopt, OOMScoreAdj: m.entry.Process.OOMScoreAdj, Note: m.Note}
}

// Exec starts a further process, in a child of the container's cgroup in the guest if
// one is named, or with limits as a run. The guest's refusal is a [GuestError]. The
// caller commits the stand-in, and closes it.
func (m *Member) Exec(ctx context.Context, standIn StandIn, process *specs.Process, cgroup string, limits *protocol.Limits) (started *standin.Pending, err error) {
	err = m.with(func(s *Sandbox) error {
		options := m.helperOptions(standIn.Start, func(pid int) error { return m.joinCgroup(ctx, s, pid) })
		if started, err = standin.Start(options, s.launch(ctx, standIn)); err != nil {
			return err
		}
		ctx, stop := started.Watch(ctx)
		defer stop()
		warnings, err := ask(ctx, m, protocol.Exec, protocol.ExecRequest{
			Container: m.id(), Attachment: standIn.attachment(), Process: process, Cgroup: cgroup, Limits: limits,
		})
		if m.log.fromGuest(warnings); err != nil {
			started.Close()
			return GuestError{err}
		}
		return nil
	})
	return started, err
}

// joinCgroup puts a further process in the container's cgroup. If the VMM is there too,
// it makes room, since many stand-ins would otherwise turn the host's OOM killer on that.
func (m *Member) joinCgroup(ctx context.Context, s *Sandbox, pid int) error {
	// freeProcesses is how many the helpers' own allowance covers.
	const freeProcesses = 16
	c, err := m.cgroup()
	if err == nil {
		err = c.AddPid("", pid)
	}
	if err != nil {
		return fmt.Errorf("join the host's cgroup: %w", err)
	}
	if !m.isFirst() {
		return nil
	}
	pids, err := c.pids()
	if err != nil || len(pids) <= freeProcesses+s.StandIns {
		return err
	}
	return m.change(ctx, func(s *Sandbox) error {
		s.StandIns = max(s.StandIns, min(len(pids), protocol.MaxProcesses))
		return limitCgroup(s.cgroup())
	})
}
