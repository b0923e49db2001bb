package container

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
)

// CheckpointOptions describe a checkpoint. [CreateOptions] restore one.
type CheckpointOptions struct {
	// ImagePath is a folder, which is made if need be. A checkpoint in it is replaced.
	ImagePath string
	// LeaveRunning keeps the container. Without it, the container ends as if it had
	// been killed, and is deleted.
	LeaveRunning bool
}

// Checkpoint saves a running or paused container. If it fails, or this process
// dies, the container goes on, and the folder keeps the checkpoint that it had.
func (c *Container) Checkpoint(ctx context.Context, options CheckpointOptions) error {
	if err := c.entry.LockContext(ctx); err != nil {
		return err
	}
	defer c.entry.Unlock()
	if err := c.settle(ctx); err != nil {
		return err
	}
	if status := c.entry.CurrentStatus(); status != specs.StateRunning && status != StatePaused {
		return fmt.Errorf("%w: it cannot be checkpointed in %s state", ErrNotRunning, status)
	}
	if err := c.save(ctx, options); err != nil {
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

func (c *Container) save(ctx context.Context, options CheckpointOptions) error {
	if err := c.sandbox.CheckSavable(); err != nil {
		return err
	}
	draft, err := checkpoint.NewDraft(options.ImagePath)
	if err != nil {
		return err
	}
	defer draft.Close()
	return c.sandbox.Save(ctx, draft, !options.LeaveRunning)
}
