package container

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

// killPatience is how long a guest has to take a signal, or to obey SIGKILL.
const killPatience = 10 * time.Second

// Kill signals the container's first process, or all of its processes. SIGKILL
// does not depend on the guest, and the container has stopped when it returns.
func (c *Container) Kill(ctx context.Context, signal syscall.Signal, all bool) error {
	if status := c.status(); status == specs.StateStopped || c.record.StandIn.PID == 0 {
		if all {
			return nil
		}
		return ErrNotRunning
	}
	if signal == syscall.SIGKILL {
		return c.stop(ctx, all)
	}
	callCtx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	_, err := call(callCtx, c, protocol.Kill, protocol.KillRequest{Container: c.guestID(), Signal: int(signal), All: all})
	if err != nil && c.endedInGuest(callCtx) {
		return nil
	}
	return err
}

// stop kills the workload in the guest, so that its output and its writes
// still arrive. If the guest does not oblige, it kills the stand-in.
func (c *Container) stop(ctx context.Context, all bool) error {
	if c.record.Status != specs.StateCreating && c.record.StandIn.Alive() {
		deadline := time.Now().Add(killPatience)
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		if _, err := call(ctx, c, protocol.Kill, protocol.KillRequest{Container: c.guestID(), Signal: int(syscall.SIGKILL), All: all}); err != nil {
			logrus.Debugf("kill %s in its guest: %v", c.record.ID, err)
		}
		c.record.StandIn.AwaitExit(time.Until(deadline))
	}
	return c.record.StandIn.Kill()
}

// Pause freezes the container's processes. All that they wrote is on the host
// when it returns. The VM itself goes on running.
func (c *Container) Pause(ctx context.Context) error {
	return c.change(func() error {
		if status := c.status(); status != specs.StateRunning {
			return fmt.Errorf("%w: it is %s", ErrNotRunning, status)
		}
		c.record.Status = StatePaused
		_, err := call(ctx, c, protocol.Pause, c.guestID())
		return err
	})
}

// Resume thaws a paused container.
func (c *Container) Resume(ctx context.Context) error {
	return c.change(func() error {
		if status := c.status(); status != StatePaused {
			return fmt.Errorf("container not paused: it is %s", status)
		}
		c.record.Status = specs.StateRunning
		_, err := call(ctx, c, protocol.Resume, c.guestID())
		return err
	})
}

// Stats reads the container's cgroup in the guest.
func (c *Container) Stats(ctx context.Context) (*cgroups.Stats, error) {
	stats, err := call(ctx, c, protocol.Stats, c.guestID())
	return &stats.Cgroup, err
}
