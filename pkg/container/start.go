package container

import (
	"context"
	"errors"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/protocol"
)

// Start runs the program of a created container.
func (c *Container) Start(ctx context.Context) error {
	err := c.entry.Change(func() error {
		if status := c.entry.CurrentStatus(); status != specs.StateCreated {
			return fmt.Errorf("cannot start a container that is %s", status)
		}
		if err := c.sandbox.ConnectNetwork(ctx); err != nil {
			return runtimeFault{fmt.Errorf("connect the guest to its network: %w", err)}
		}
		c.entry.Status = specs.StateRunning
		_, err := sandbox.Call(ctx, c.sandbox, protocol.Start, c.sandbox.ID())
		if err != nil && c.sandbox.Ended(ctx) {
			// A quick program's exit can take the VM away before the answer.
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	c.runtime.log.Debug("phase: container started")
	if err := runHooks("poststart", c.entry.Hooks.Poststart, c.entry.OCI(specs.StateRunning)); err != nil {
		return errors.Join(err, c.sandbox.Stop(ctx, true, killPatience))
	}
	return nil
}
