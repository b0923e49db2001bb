package container

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// CheckpointOptions describe a checkpoint. [CreateOptions] restore one.
type CheckpointOptions struct {
	// ImagePath is a directory, which is made if need be. A checkpoint in it is replaced.
	ImagePath string
	// LeaveRunning keeps the container. Without it, the container ends as if it had
	// been killed, and is deleted.
	LeaveRunning bool
}

// Checkpoint saves a running or paused container. If it fails, or this process
// dies, the container goes on, and the directory keeps the checkpoint that it had.
func (c *Container) Checkpoint(ctx context.Context, options CheckpointOptions) error {
	return c.locked(ctx, func() error { return c.checkpoint(ctx, options) })
}

func (c *Container) checkpoint(ctx context.Context, options CheckpointOptions) error {
	if status := c.entry.CurrentStatus(); status != specs.StateRunning && status != StatePaused {
		return fmt.Errorf("%w: it cannot be checkpointed in %s state", ErrNotRunning, status)
	}
	if c.lacksRecipe() {
		return fmt.Errorf("cannot checkpoint container %s: it was started by the `do` of an older csbx, which kept nothing to fork it from; start it again", c.entry.ID)
	}
	if err := c.member.Checkpoint(ctx, options.ImagePath, !options.LeaveRunning); err != nil {
		return fmt.Errorf("cannot checkpoint container %s: %w", c.entry.ID, cmp.Or(context.Cause(ctx), err))
	}
	if options.LeaveRunning {
		return nil
	}
	if !c.awaitStandIn(ctx) {
		return fmt.Errorf("container %s is saved, but its last output has not been read; read that, and then delete the container", c.entry.ID)
	}
	return c.destroy()
}

// awaitStandIn tells whether a saved container's stand-in has ended. That of 0.2.0
// first writes output that is in no checkpoint, so it must not be killed.
func (c *Container) awaitStandIn(ctx context.Context) bool {
	const patience, step = 2 * time.Minute, time.Second
	for deadline := time.Now().Add(patience); !c.entry.StandIn.AwaitExit(step); {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
	}
	return true
}
