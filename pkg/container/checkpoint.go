package container

import (
	"cmp"
	"context"
	"fmt"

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
	if err := c.entry.Lock(); err != nil {
		return err
	}
	defer c.entry.Unlock()
	if err := c.entry.Load(); err != nil {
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
	c.entry.StandIn.AwaitExit(killPatience) // One whose output nobody reads is killed.
	return c.destroy()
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
