package container

import (
	"context"
	"errors"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Start runs the program of a created container.
func (c *Container) Start(ctx context.Context) error {
	err := c.change(ctx, func() error {
		if status := c.entry.CurrentStatus(); status != specs.StateCreated {
			return fmt.Errorf("cannot start a container that is %s", status)
		}
		if err := c.member.ConnectNetwork(ctx); err != nil {
			return runtimeFault{fmt.Errorf("connect the guest to its network: %w", err)}
		}
		err := c.setStatus(ctx, specs.StateRunning, c.member.Start)
		if err != nil && c.member.Ended(ctx) {
			// A quick program's exit can take the VM away before the answer.
			c.entry.Status, c.entry.Unsettled = specs.StateRunning, false
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	c.runtime.log.Debug("phase: container started")
	if len(c.entry.Hooks.Poststart) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer c.entry.OnEviction(cancel)()
	if err := runHooks(ctx, "poststart", c.entry.Hooks.Poststart, c.entry.OCI(specs.StateRunning)); err != nil {
		return errors.Join(err, c.member.Stop(ctx, true, killPatience))
	}
	return nil
}
