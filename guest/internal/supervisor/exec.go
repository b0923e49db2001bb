package supervisor

import (
	"cmp"
	"context"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/process"
	"github.com/csbx/csbx/guest/internal/run"
	"github.com/csbx/csbx/pkg/protocol"
)

// task is the process of a container or of an exec.
type task struct {
	*process.Process
	// run is the run that it is the first process of, if any but run 0.
	run *run.Run
	// lossesAtStart is what the sandbox's count of losses was then.
	lossesAtStart int64
}

func (c *container) launch(ctx context.Context, attachment protocol.Attachment, launch oci.Launch) (p *task, err error) {
	p = &task{lossesAtStart: c.sandbox.losses.Load()}
	p.Process, err = c.sandbox.standIns.Launch(ctx, c.oci, attachment, launch)
	return p, err
}

func (c *container) relay(p *task) {
	p.Relay(p.run.LimitOutput, func() {
		// Input may tell of the host's changes to files, and an open through an
		// overlay does not ask the host.
		if c.mounts.Overlaid {
			_ = c.sandbox.Files.Sync(context.Background()) // It fails only as the sandbox ends.
		}
	})
}

// Exec starts a further process in a container.
func (s *Supervisor) Exec(ctx context.Context, request protocol.ExecRequest) error {
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	if err := c.holdThawed(ctx); err != nil {
		return err
	}
	defer c.mu.RUnlock()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	if err := s.Files.Sync(ctx); err != nil {
		return err
	}
	command := commandOf(request.Process)
	if c.confinement != nil || request.Limits != nil {
		if err := launcher.CheckCommand(c.init.PID, request.Process); err != nil {
			return err
		}
	}
	if c.confinement != nil {
		launcher.Wrap(request.Process, false)
	}
	r, err := c.beginExec(command, request)
	if err != nil {
		return err
	}
	launch := oci.Launch{Spec: request.Process, Cgroup: cmp.Or(request.Cgroup, c.runs.Home())}
	if r != nil {
		launch.Files = r.Gate.Files()
	}
	p, err := c.launch(ctx, request.Attachment, launch)
	if err != nil {
		r.Abandon()
		return err
	}
	if p.run = r; r != nil {
		r.Start(p.PID)
	}
	c.relay(p)
	c.execStandIns.Store(p.StandIn, true)
	c.execs.Go(func() {
		exit, result := c.conclude(p, p.Wait())
		c.execStandIns.Delete(p.StandIn)
		p.Finish(exit, result)
	})
	return nil
}

// holdThawed takes the container's lock for reading, which keeps it from being paused. In
// a frozen cgroup an exec could not be called off, and would hold that lock for a caller
// that may have been killed.
func (c *container) holdThawed(ctx context.Context) error {
	const interval = 50 * time.Millisecond
	for c.mu.RLock(); c.oci.Cgroup().IsFrozen(); c.mu.RLock() {
		c.mu.RUnlock()
		select {
		case <-time.After(interval):
		case <-c.ended:
			return protocol.ErrNotRunning
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// commandOf names the program of a process that has not been wrapped yet.
func commandOf(process *specs.Process) string {
	if process == nil || len(process.Args) == 0 {
		return ""
	}
	return process.Args[0]
}

// beginExec returns the run of an exec, or nil for one that only starts
// /.csbx/run, which asks for its own.
func (c *container) beginExec(command string, request protocol.ExecRequest) (_ *run.Run, err error) {
	wanted := run.Request{Command: command, Exec: true, Routine: request.Limits == nil}
	switch {
	case request.Limits != nil:
		wanted.Limits, wanted.Contained = *request.Limits, *request.Limits != protocol.Limits{}
	case c.confinement != nil && command == launcher.Run:
		return nil, nil
	default:
		wanted.Bare = c.confinement == nil || request.Cgroup != ""
	}
	if !wanted.Bare {
		if wanted.Gate, err = c.newGate(request.Process); err != nil {
			return nil, err
		}
	}
	return c.runs.Begin(wanted)
}

// newGate is for the first process of a run, which under a profile has been wrapped.
func (c *container) newGate(process *specs.Process) (*launcher.Gate, error) {
	if c.confinement != nil {
		return launcher.NewGate()
	}
	return launcher.NewUnconfinedGate(launcher.Path, process)
}

// conclude returns the result of an ended process's run, or nil if it is none.
func (c *container) conclude(p *task, exit protocol.Exit) (protocol.Exit, *protocol.RunResult) {
	if p.run == nil {
		return protocol.Exit{Status: c.flushedStatus(p, exit.Status)}, nil
	}
	p.run.End(exit)
	if p.run.Limits.Output > 0 {
		p.AwaitOutput()
	}
	result, _ := p.run.Conclude(c.flushedStatus(p, exit.Status))
	return protocol.Exit{Status: result.Exit.Status}, &result
}
