package container

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// forcePatience is how long a forced deletion waits for the guest to end the
// workload. containerd kills a shim's clean-up after 5 s.
const forcePatience = 2 * time.Second

// Delete removes a container that has stopped or was never started. With force
// it removes any, however damaged, and a container that is not there is no error.
func (r *Runtime) Delete(ctx context.Context, id string, force bool) error {
	entry, err := r.root.Open(id)
	if err == nil {
		defer entry.Close()
		err = r.container(entry).delete(ctx, force)
	}
	if force && errors.Is(err, ErrNotExist) {
		return nil
	}
	return err
}

// Delete removes this container, by force, unless someone else has.
func (c *Container) Delete(ctx context.Context) error {
	if err := c.delete(ctx, true); !errors.Is(err, ErrNotExist) {
		return err
	}
	return nil
}

func (c *Container) delete(ctx context.Context, force bool) error {
	load, patience := c.entry.Load, killPatience
	if force {
		load, patience = c.entry.Salvage, forcePatience
	}
	if err := load(); err != nil {
		return err
	}
	if force {
		// Before the lock, whose holder may be waiting for this very guest.
		if err := c.sandbox.Stop(ctx, true, patience); err != nil {
			return err
		}
	}
	if err := c.entry.Lock(); err != nil {
		return err
	}
	defer c.entry.Unlock()
	if c.entry.Removed() {
		return ErrNotExist
	}
	if err := load(); err != nil {
		return err
	}
	if status := c.entry.CurrentStatus(); !force && status != specs.StateStopped && status != specs.StateCreated {
		return fmt.Errorf("cannot delete container %s that is not stopped: %s; kill it, or use --force", c.entry.ID, status)
	}
	if err := c.sandbox.Stop(ctx, true, patience); err != nil {
		return err
	}
	return c.destroy()
}

// destroy removes whatever there is of a container. It serves both a failed
// creation and deletion. The state goes last, so that it can be tried again.
func (c *Container) destroy() error {
	if err := c.sandbox.Leave(); err != nil {
		return fmt.Errorf("remove container %s: %w", c.entry.ID, err)
	}
	if err := c.entry.Remove(); err != nil {
		return err
	}
	if err := runPoststop(&c.entry.Record); err != nil {
		c.runtime.log.Warn(err)
	}
	return nil
}
