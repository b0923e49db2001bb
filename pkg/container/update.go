package container

import (
	"context"
	"fmt"
	"io"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
)

// Update changes the limits that are set in update, and not zero. It refuses
// limits that the VM has no room for.
func (c *Container) Update(ctx context.Context, update specs.LinuxResources) error {
	return c.entry.Change(func() error {
		if c.entry.CurrentStatus() == specs.StateStopped {
			return ErrNotRunning
		}
		after := bundle.Merge(c.entry.Resources, update)
		if ceiling := c.entry.Ceiling; ceiling != nil {
			if limit := bundle.Exceeds(after, *ceiling); limit != "" {
				return fmt.Errorf("under the profile %s, an update cannot loosen the %s; create the container anew", c.entry.Profile, limit)
			}
		}
		return c.sandbox.Update(ctx, after)
	})
}

// ReadResources parses the limits of an update.
func ReadResources(name string, r io.Reader) (*specs.LinuxResources, error) {
	return bundle.Decode[specs.LinuxResources](name, r)
}
