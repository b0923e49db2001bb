package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/network"
)

const (
	// bootFile in the root names the host's boot. No container can have that id.
	bootFile = "@boot"
	// maxConsoles bounds the console logs that --debug keeps.
	maxConsoles = 32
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
	if err := c.record.StandIn.kill(); err != nil {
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

// collectAfterReboot removes, once for each boot of the host, the containers
// of earlier boots. It matters where the root is not on a tmpfs.
func (r *Runtime) collectAfterReboot() {
	marker := filepath.Join(r.options.Root, bootFile)
	if seen, err := os.ReadFile(marker); err == nil && string(seen) == bootID() {
		return
	}
	states, err := r.List()
	for _, state := range states {
		c, loadErr := r.Load(state.ID)
		if loadErr != nil {
			continue
		}
		if c.record.Creator.Boot != bootID() {
			// Its cgroup went with that boot, and the name may be another's now.
			err = errors.Join(err, os.RemoveAll(c.dir.Name()))
			err = errors.Join(err, runHooks("poststop", c.record.Hooks.Poststop, c.ociState(specs.StateStopped)))
		}
		c.Close()
	}
	if err := errors.Join(err, os.WriteFile(marker, []byte(bootID()), 0o600)); err != nil {
		logrus.Debugf("remove the containers of an earlier boot: %v", err)
	}
}

// prepareScratchDir removes the disks that a crash of the host left there.
func prepareScratchDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing folder is made below.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), bootID()) {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // Another run may be first.
		}
	}
	return os.MkdirAll(dir, 0o700)
}

// prepareConsoleDir makes room for one more console log.
func prepareConsoleDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing folder is made below.
	var logs []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			logs = append(logs, info)
		}
	}
	slices.SortFunc(logs, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, log := range logs[min(len(logs), maxConsoles-1):] {
		_ = os.Remove(filepath.Join(dir, log.Name())) // Another run may be first.
	}
	return os.MkdirAll(dir, 0o700)
}
