package container

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// killPatience is how long a guest has to take a signal, or to obey SIGKILL.
const killPatience = 10 * time.Second

// Kill signals the container's first process, or all of its processes. SIGKILL
// does not depend on the guest, and the container has stopped when it returns.
func (c *Container) Kill(ctx context.Context, signal syscall.Signal, all bool) error {
	if status := c.entry.CurrentStatus(); status == specs.StateStopped || c.entry.StandIn.PID == 0 {
		if all {
			return nil
		}
		return ErrNotRunning
	}
	if signal == syscall.SIGKILL {
		return c.member.Stop(ctx, all, killPatience)
	}
	callCtx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	err := c.member.Signal(callCtx, signal, all)
	if err != nil && c.member.Ended(callCtx) {
		return nil
	}
	return err
}

// Pause freezes the container's processes. All that they wrote is on the host
// when it returns. The VM itself goes on running.
func (c *Container) Pause(ctx context.Context) error {
	return c.change(ctx, func() error {
		if status := c.entry.CurrentStatus(); status != specs.StateRunning {
			return fmt.Errorf("%w: it is %s", ErrNotRunning, status)
		}
		return c.setStatus(ctx, StatePaused, c.member.Pause)
	})
}

// Resume thaws a paused container.
func (c *Container) Resume(ctx context.Context) error {
	return c.change(ctx, func() error {
		if status := c.entry.CurrentStatus(); status != StatePaused {
			return fmt.Errorf("container not paused: it is %s", status)
		}
		return c.setStatus(ctx, specs.StateRunning, c.member.Resume)
	})
}

// Stats reads the container's cgroup in the guest.
func (c *Container) Stats(ctx context.Context) (*cgroups.Stats, error) { return c.member.Stats(ctx) }
