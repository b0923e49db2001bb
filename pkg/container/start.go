package container

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

// Start runs the program of a created container.
func (c *Container) Start(ctx context.Context) error {
	err := c.change(func() error {
		if status := c.status(); status != specs.StateCreated {
			return fmt.Errorf("cannot start a container that is %s", status)
		}
		if c.record.VM != nil {
			if err := c.joinNetwork(ctx); err != nil {
				return runtimeFault{fmt.Errorf("connect the guest to its network: %w", err)}
			}
		}
		c.record.Status = specs.StateRunning
		_, err := call(ctx, c, protocol.Start, c.guestID())
		if err != nil && c.endedInGuest(ctx) {
			// A quick program's exit can take the VM away before the answer.
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	logrus.Debug("phase: container started")
	if err := runHooks("poststart", c.record.Hooks.Poststart, c.ociState(specs.StateRunning)); err != nil {
		return errors.Join(err, c.stop(ctx, true))
	}
	return nil
}

func (c *Container) joinNetwork(ctx context.Context) error {
	conn, err := c.dial(ctx, monitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
		return err
	}
	return monitor.Start(conn, network.JoinOptions{Resolvers: c.resolvers(), Pod: c.record.VM.PodResources != nil})
}
