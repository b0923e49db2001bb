package container

import (
	"context"
	"errors"
	"fmt"

	"github.com/csbx/csbx/pkg/internal/adhoc"
	"github.com/csbx/csbx/pkg/internal/profile"
)

// Keep copies to dir what the container of a [CommandBundle] makes or changes
// in /work. It is called before [Container.Start], and the copy is made when the
// command has ended, before its status comes. Then wait tells how that went, and
// names the files that cannot be kept.
func (c *Container) Keep(ctx context.Context, dir string) (wait func() (leftOut string, err error), err error) {
	failed := func(err error) error { return fmt.Errorf("keep %s in %s: %w", adhoc.WorkDir, dir, err) }
	if !helperReady.Load() {
		return nil, errNoHelper
	}
	limit, err := c.runtime.diskSize()
	if err != nil {
		return nil, failed(err)
	}
	changes, err := c.sandbox.OpenChanges(ctx, adhoc.WorkDir)
	if err != nil {
		return nil, failed(err)
	}
	folder, rules, err := adhoc.OpenKeepDir(dir, invokingUser(), limit)
	if err != nil {
		changes.Close()
		return nil, failed(err)
	}
	received := c.sandbox.ReceiveChanges(changes, folder, rules)
	return func() (string, error) {
		leftOut, err := received()
		if err != nil {
			err = failed(err)
		}
		return leftOut, err
	}, nil
}

func (r *Runtime) diskSize() (int64, error) {
	s, err := r.options.Settings()
	if err != nil {
		return 0, err
	}
	if s.Profile == "" {
		return 0, errors.New("that takes a profile")
	}
	p, err := profile.Load(s.Profile)
	if err != nil {
		return 0, err
	}
	return p.Disk.Bytes, nil
}
