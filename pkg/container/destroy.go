package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/network"
)

// Delete removes a container that has stopped or was never started. With force
// it removes any, however damaged, and a container that is not there is no error.
func (r *Runtime) Delete(ctx context.Context, id string, force bool) error {
	c, err := r.open(id)
	if err == nil {
		defer c.Close()
		err = c.delete(ctx, force)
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
	load := func() error {
		err := c.load(stateFile)
		if err != nil && force && !errors.Is(err, errNewerState) {
			// With neither file, nothing was made but the folder.
			_ = c.load(spareFile)
			return nil
		}
		return err
	}
	if err := load(); err != nil {
		return err
	}
	if force {
		// Before the lock, whose holder may be waiting for this very guest.
		if err := c.stop(ctx, true); err != nil {
			return err
		}
	}
	unlock, err := c.lock()
	if err != nil {
		return err
	}
	defer unlock()
	if !bundle.SameFile(c.path("."), c.dir.Name()) {
		return ErrNotExist // Someone else deleted it meanwhile.
	}
	if err := load(); err != nil {
		return err
	}
	if status := c.status(); !force && status != specs.StateStopped && status != specs.StateCreated {
		return fmt.Errorf("cannot delete container %s that is not stopped: %s; kill it, or use --force", c.record.ID, status)
	}
	if err := c.stop(ctx, true); err != nil {
		return err
	}
	return c.destroy()
}

// destroy removes whatever there is of a container. It serves both a failed
// creation and deletion. The state goes last, so that it can be tried again.
func (c *Container) destroy() error {
	if err := c.record.StandIn.Kill(); err != nil {
		return err
	}
	if err := errors.Join(c.removeCgroup(), c.removeVM(), c.releaseExports()); err != nil {
		return fmt.Errorf("remove container %s: %w", c.record.ID, err)
	}
	if err := os.RemoveAll(c.dir.Name()); err != nil {
		return err
	}
	if err := runHooks("poststop", c.record.Hooks.Poststop, c.ociState(specs.StateStopped)); err != nil {
		logrus.Warn(err)
	}
	return nil
}

// removeVM removes what a monitor that was killed could not.
func (c *Container) removeVM() error {
	vm := c.record.VM
	if vm == nil {
		return nil
	}
	if vm.DiskPath != "" {
		if err := os.Remove(vm.DiskPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if vm.NetworkNamespace == "" {
		return nil
	}
	return network.Cleanup(vm.NetworkNamespace)
}

// releaseExports takes a pod member's files from the sandbox that outlives it.
func (c *Container) releaseExports() error {
	if c.record.Sandbox == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), killPatience)
	defer cancel()
	files, err := c.dialFileServer(ctx)
	if err != nil {
		return nil // The sandbox has ended, and its exports with it.
	}
	defer files.Close()
	return files.Release(ctx, string(c.record.ProcessID))
}
