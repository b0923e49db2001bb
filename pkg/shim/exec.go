package shim

import (
	"context"
	"fmt"
	"syscall"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
)

// process returns the exec with that ID, or the first process if the ID is empty.
func (c *container) process(execID string) (*tracked, error) {
	if execID == "" {
		return c.first, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p, ok := c.execs[execID]
	if !ok {
		return nil, fmt.Errorf("exec %s in container %s: %w", execID, c.id, errdefs.ErrNotFound)
	}
	return p, nil
}

// execIDs maps the pids of started execs to their IDs.
func (c *container) execIDs() map[int]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	ids := map[int]string{}
	for id, p := range c.execs {
		ids[int(p.state().pid)] = id
	}
	return ids
}

func (c *container) addExec(ctx context.Context, r *taskapi.ExecProcessRequest) (err error) {
	if r.Spec == nil {
		return fmt.Errorf("exec %s has no process spec: %w", r.ExecID, errdefs.ErrInvalidArgument)
	}
	requested := stdio.Stdio{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}
	streams, logger, err := adaptStreams(ctx, requested)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			logger.close()
		}
	}()
	p, err := c.init.Exec(ctx, c.init.Bundle, &process.ExecConfig{
		ID: r.ExecID, Terminal: r.Terminal, Stdin: r.Stdin, Stdout: streams.Stdout, Stderr: streams.Stderr, Spec: r.Spec,
	})
	if err != nil {
		return err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if _, taken := c.execs[r.ExecID]; taken {
		return fmt.Errorf("exec %s in container %s: %w", r.ExecID, c.id, errdefs.ErrAlreadyExists)
	}
	c.execs[r.ExecID] = track(p, requested)
	c.execs[r.ExecID].logger = logger
	c.events.send(&events.TaskExecAdded{ContainerID: c.id, ExecID: r.ExecID})
	return nil
}

func (c *container) startExec(ctx context.Context, p *tracked) error {
	c.mu.Lock()
	if c.isEnding() {
		c.mu.Unlock()
		return fmt.Errorf("container %s is not running: %w", c.id, errdefs.ErrFailedPrecondition)
	}
	c.stragglers.Add(1)
	c.mu.Unlock()

	exit := watchExit()
	if err := p.Start(ctx); err != nil {
		exit.cancel()
		c.stragglers.Done()
		if p.state().status == task.Status_CREATED {
			p.note(task.Status_STOPPED) // Its client is waiting for it already.
		}
		return err
	}
	p.note(task.Status_RUNNING)
	c.events.send(&events.TaskExecStarted{ContainerID: c.id, ExecID: p.ID(), Pid: uint32(p.Pid())})
	go func() {
		defer c.stragglers.Done()
		c.setExited(p, exit.wait(p.Pid()))
	}()
	// The process package starts an exec together with its logger.
	if err := p.logger.await(ctx); err != nil {
		_ = p.Kill(context.WithoutCancel(ctx), uint32(syscall.SIGKILL), false) // It may have ended.
		return err
	}
	return nil
}

func (c *container) deleteExec(ctx context.Context, p *tracked) error {
	if err := p.Delete(ctx); err != nil {
		return err
	}
	p.logger.close()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.execs, p.ID())
	return nil
}
