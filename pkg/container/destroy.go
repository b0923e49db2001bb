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
// it removes any, however damaged and whoever is at work on it, and a container
// that is not there is no error.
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
	lock := func() error { return c.entry.Lock(ctx) }
	if force {
		load, lock, patience = c.entry.Salvage, c.entry.Seize, forcePatience
	}
	if err := load(); err != nil {
		return err
	}
	// By force it stops before the lock, whose holder may be waiting for this very guest.
	if !force {
		c.settleIfAbandoned()
	} else if err := c.member.Stop(ctx, true, patience); err != nil {
		return err
	}
	if err := lock(); err != nil {
		return err
	}
	defer c.entry.Unlock()
	if err := load(); err != nil {
		return err
	}
	if status := c.entry.CurrentStatus(); !force && status != specs.StateStopped && status != specs.StateCreated {
		return fmt.Errorf("cannot delete container %s that is not stopped: %s; kill it, or use --force", c.entry.ID, status)
	}
	if err := c.member.Stop(ctx, true, patience); err != nil {
		return err
	}
	return c.destroy()
}

// removeAbandoned frees an id from what is left of a creation whose process was
// killed. That container never came to be, so nobody knows to delete it.
func (r *Runtime) removeAbandoned(id string) (removed bool) {
	entry, err := r.root.Open(id)
	if err != nil {
		return errors.Is(err, ErrNotExist)
	}
	defer entry.Close()
	// A living creator holds the lock.
	if locked, _ := entry.TryLock(); !locked || entry.Load() != nil || entry.Status != specs.StateCreating {
		return false
	}
	if err = r.container(entry).destroy(); err != nil {
		r.log.Warn(err)
	}
	return err == nil
}

// destroy removes whatever there is of a container. It serves both a failed
// creation and deletion. The state goes last, so that it can be tried again.
func (c *Container) destroy() error {
	if err := c.member.Leave(); err != nil {
		return fmt.Errorf("remove container %s: %w", c.entry.ID, err)
	}
	if err := c.entry.Remove(); errors.Is(err, ErrNotExist) {
		return nil // Whoever removed it runs the hooks.
	} else if err != nil {
		return err
	}
	if err := runPoststop(&c.entry.Container); err != nil {
		c.runtime.log.Warn(err)
	}
	return nil
}
