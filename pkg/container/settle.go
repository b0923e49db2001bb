package container

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

// A change is made in the guest and then saved. A subcommand that is killed in
// between would leave the two at odds for good: a container that is frozen and
// said to run takes neither exec nor resume. So the record first says what is
// under way, and the next to find that with the lock free settles it.

// settlePatience bounds what a guest that hangs can add to a mere look at the state.
const settlePatience = 10 * time.Second

// locked runs an action on the settled record, under the lock.
func (c *Container) locked(ctx context.Context, action func() error) error {
	return c.entry.Locked(ctx, func() error {
		if err := c.settle(ctx); err != nil {
			return err
		}
		return action()
	})
}

// change is [Container.locked] that saves the result.
func (c *Container) change(ctx context.Context, action func() error) error {
	return c.locked(ctx, func() error { return c.entry.Change(action) })
}

// setStatus makes the call that gives the container a status, within [Container.change].
func (c *Container) setStatus(ctx context.Context, status specs.ContainerState, call func(context.Context) error) error {
	e := c.entry
	e.Unsettled = true
	if err := e.Save(); err != nil {
		return err
	}
	err := call(ctx)
	if errors.Is(err, protocol.ErrNoAnswer) {
		return err
	}
	if e.Unsettled = false; err != nil {
		return errors.Join(err, e.Save())
	}
	e.Status = status
	return nil
}

// settleIfAbandoned does not wait for a subcommand that is still at work.
func (c *Container) settleIfAbandoned() {
	if c.entry.Settled() {
		return
	}
	if locked, _ := c.entry.TryLock(); !locked { // One that has been removed needs nothing.
		return
	}
	defer c.entry.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), settlePatience)
	defer cancel()
	err := c.entry.Load()
	if err == nil {
		err = c.settle(ctx)
	}
	if err != nil {
		c.runtime.log.Warn(err)
	}
}

// settle completes a start, a resume or an update that was cut off, and undoes a
// pause, whose files may not have reached the host. The guest takes each of these
// calls twice as it takes it once. The caller holds the lock, and has read the record under it.
func (c *Container) settle(ctx context.Context) error {
	e := c.entry
	if e.Settled() {
		return nil
	}
	var err error
	if e.Unsettled {
		call := c.member.Resume
		if e.Status == specs.StateCreated {
			call = c.member.Start
		}
		if err = call(ctx); err == nil {
			e.Status = specs.StateRunning
		}
	}
	if wanted := e.WantedResources; wanted != nil && err == nil {
		err = c.member.Update(ctx, e.Resources, *wanted)
	}
	if ctx.Err() == nil && !errors.Is(err, protocol.ErrNoAnswer) {
		e.Unsettled, e.WantedResources = false, nil
	}
	if e.CurrentStatus() == specs.StateStopped {
		err = nil
	}
	if err := errors.Join(err, e.Save()); err != nil {
		return fmt.Errorf("finish an interrupted change to container %s: %w", e.ID, err)
	}
	return nil
}
