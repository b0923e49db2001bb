package container

import (
	"context"
	"io"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/plan"
)

// Update changes the limits that are set in update, and not zero. It refuses
// limits that the VM has no room for.
func (c *Container) Update(ctx context.Context, update specs.LinuxResources) error {
	return c.change(ctx, func() error {
		if c.entry.CurrentStatus() == specs.StateStopped {
			return ErrNotRunning
		}
		before, after, err := plan.Update(c.entry.Resources, update, c.entry.Ceiling, c.entry.Profile)
		if err != nil {
			return err
		}
		return c.member.Update(ctx, before, after)
	})
}

// NarrowEgress replaces the egress list of the container's sandbox with one that
// allows no more, and cuts the connections that it denies. No entries deny all.
func (c *Container) NarrowEgress(ctx context.Context, allow []string) error {
	return c.member.NarrowEgress(ctx, allow)
}

// ReadResources parses the limits of an update.
func ReadResources(name string, r io.Reader) (*specs.LinuxResources, error) {
	return bundle.Decode[specs.LinuxResources](name, r)
}
