package main

import (
	"context"
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/modules"
	"github.com/csbx/csbx/guest/internal/share"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// mountAll mounts the container's root and the sources of its bind mounts in
// the guest, and points the spec at them.
func (c *container) mountAll(ctx context.Context, request *protocol.CreateRequest) (err error) {
	if err := os.MkdirAll(c.dir, 0o755); err != nil {
		return err
	}
	c.onRelease(func() error { return os.RemoveAll(c.dir) })
	if c.sandbox.owner() != nil {
		// Exports that another container mounted may have changed since.
		if err := c.sandbox.share.Sync(ctx); err != nil {
			return err
		}
	}
	spec, mountRoot := request.Spec, c.mountShare
	if c.confinement != nil {
		mountRoot, c.overlay = c.mountOverlaid, scratchDir
	}
	if spec.Root.Path, err = c.mountTree(request.Root, request.Below[request.Root.ID], mountRoot); err != nil {
		return err
	}
	if spec.Root.Path, err = c.restrictRoot(spec.Root.Path, request.RootFlags); err != nil {
		return err
	}
	// libcontainer mounts in order, so it finds the earlier mounts at these paths.
	for i, inside := range request.Rebinds {
		spec.Mounts[i].Source = path.Join(spec.Root.Path, inside)
	}
	for i, export := range request.Binds {
		mount, below := &spec.Mounts[i], request.Below[export.ID]
		if mount.Source, err = c.mountTree(export, below, c.mountShare); err != nil {
			return err
		}
		c.destinations[export.ID] = mount.Destination
		for _, m := range below {
			c.destinations[m.ID] = path.Join(mount.Destination, m.Path)
		}
	}
	for i, memory := range request.SharedMemory {
		if spec.Mounts[i].Source, err = c.sandbox.storage.sharedMemory(memory); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Source == guestboot.ModulesDir }) {
		if err := modules.Mount(); err != nil {
			return err
		}
	}
	if err := c.mountDisks(request); err != nil {
		return err
	}
	return c.mountSockets(request)
}

// mountTree mounts an export and those below it, and returns the path of the whole.
func (c *container) mountTree(top fileshare.Mount, below []fileshare.Submount, mount func(fileshare.Mount) (string, error)) (string, error) {
	source, err := mount(top)
	if err != nil || len(below) == 0 {
		return source, err
	}
	tree, err := share.NewTree(source)
	if err != nil {
		return "", err
	}
	c.onRelease(tree.Remove)
	for _, m := range below {
		if source, err = mount(m.Mount); err == nil {
			err = tree.Graft(source, m)
		}
		if err != nil {
			return "", err
		}
	}
	return string(tree), nil
}

// restrictRoot returns a copy of the root that has the flags, since another
// container may share the export without them.
func (c *container) restrictRoot(root string, flags protocol.RootFlags) (string, error) {
	var attr unix.MountAttr
	for bit, wanted := range map[uint64]bool{
		unix.MOUNT_ATTR_NOSUID: flags.NoSetuid, unix.MOUNT_ATTR_NOEXEC: flags.NoExec, unix.MOUNT_ATTR_NOSYMFOLLOW: flags.NoSymlinks,
	} {
		if wanted {
			attr.Attr_set |= bit
		}
	}
	if attr.Attr_set == 0 {
		return root, nil
	}
	tree, err := share.NewTree(root)
	if err != nil {
		return "", err
	}
	c.onRelease(tree.Remove)
	if err := unix.MountSetattr(unix.AT_FDCWD, string(tree), 0, &attr); err != nil {
		return "", fmt.Errorf("restrict the root as the host does: %w", err)
	}
	return string(tree), nil
}

func (c *container) mountShare(export fileshare.Mount) (string, error) {
	tree, err := c.sandbox.share.Mount(export)
	if err == nil {
		c.onRelease(func() error { return c.sandbox.share.Unmount(export, tree) })
	}
	return string(tree), err
}

// mountOverlaid puts a throw-away layer on an export. Only a folder can have one.
func (c *container) mountOverlaid(export fileshare.Mount) (string, error) {
	lower, err := c.mountShare(export)
	if err != nil || export.Type != unix.S_IFDIR {
		return lower, err
	}
	overlay, err := c.sandbox.storage.mountOverlay(lower)
	if err != nil {
		return "", err
	}
	forget := c.sandbox.share.Overlay(export.Export, overlay.merged())
	c.onRelease(func() error { forget(); return overlay.remove() })
	return overlay.merged(), nil
}
