package container

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/protocol"
)

// Update changes the limits that are set in update, and not zero. It refuses
// limits that the VM has no room for.
func (c *Container) Update(ctx context.Context, update specs.LinuxResources) error {
	return c.change(func() error {
		if c.status() == specs.StateStopped {
			return ErrNotRunning
		}
		before, after := c.record.Resources, bundle.Merge(c.record.Resources, update)
		if err := c.checkUpdate(before, after); err != nil {
			return err
		}
		err := c.setLimits(ctx, after)
		if err != nil {
			err = errors.Join(err, c.setLimits(ctx, before))
		}
		return err
	})
}

func (c *Container) checkUpdate(before, after specs.LinuxResources) error {
	if c.record.Ceiling != nil {
		if limit := bundle.Exceeds(after, *c.record.Ceiling); limit != "" {
			return fmt.Errorf("under the profile %s, an update cannot loosen the %s; create the container anew", c.record.Profile, limit)
		}
	}
	vm := c.record.VM
	if vm == nil {
		sandbox, err := c.runtime.findSandbox(c.record.Sandbox)
		if err != nil {
			return err
		}
		vm = sandbox.VM
	}
	return vm.Size.CheckUpdate(before, after)
}

func (c *Container) setLimits(ctx context.Context, limits specs.LinuxResources) error {
	c.record.Resources = limits
	if err := c.limitCgroup(); err != nil {
		return fmt.Errorf("set the host's cgroup: %w", err)
	}
	_, err := call(ctx, c, protocol.Update, protocol.UpdateRequest{Container: c.guestID(), Resources: bundle.GuestResources(limits)})
	return err
}

// ReadResources parses the limits of an update.
func ReadResources(name string, r io.Reader) (*specs.LinuxResources, error) {
	return bundle.Decode[specs.LinuxResources](name, r)
}
