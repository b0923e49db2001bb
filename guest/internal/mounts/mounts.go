// Package mounts mounts a container's root and the sources of its bind mounts in the
// guest: shared files, overlays, shared memory and disks.
package mounts

import (
	"fmt"
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/loopdisk"
	"github.com/csbx/csbx/guest/internal/modules"
	"github.com/csbx/csbx/guest/internal/overlay"
	"github.com/csbx/csbx/guest/internal/share"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// Sources is what the containers of a guest mount from.
type Sources struct {
	share  *share.Relay
	memory sharedMemory
	Disks  loopdisk.Disks
}

// NewSources takes the relay for the host's files.
func NewSources(files *share.Relay) *Sources {
	return &Sources{share: files, memory: sharedMemory{users: map[string]int{}}}
}

// Set is the mounts of one container.
type Set struct {
	from      *Sources
	onRelease func(undo func() error)
	// Overlaid says that the root's changes stay in the guest.
	Overlaid bool
	// Destinations has where the container has each export that it may write to.
	Destinations map[fileshare.ExportID]string
	// Disks are those that have not been released.
	Disks []Disk
}

// Mount makes a container's mounts, and points the spec at them. It gives onRelease the
// undoing of each step, also if a later one fails.
func (from *Sources) Mount(request *protocol.CreateRequest, onRelease func(undo func() error)) (*Set, error) {
	s := &Set{from: from, onRelease: onRelease, Destinations: map[fileshare.ExportID]string{}}
	return s, s.mountAll(request)
}

func (s *Set) mountAll(request *protocol.CreateRequest) (err error) {
	spec, mountRoot := request.Spec, s.mountShare
	if s.Overlaid = request.Root.Overlaid; s.Overlaid {
		mountRoot = s.mountOverlaid
	} else {
		s.place("/", request.Root, request.Below[request.Root.ID])
	}
	if spec.Root.Path, err = s.mountTree(request.Root, request.Below[request.Root.ID], mountRoot); err != nil {
		return err
	}
	if spec.Root.Path, err = s.restrictRoot(spec.Root.Path, request.RootFlags); err != nil {
		return err
	}
	// libcontainer mounts in order, so it finds the earlier mounts at these paths.
	for i, inside := range request.Rebinds {
		spec.Mounts[i].Source = path.Join(spec.Root.Path, inside)
	}
	for i, export := range request.Binds {
		mount, below := &spec.Mounts[i], request.Below[export.ID]
		if mount.Source, err = s.mountTree(export, below, s.mountShare); err != nil {
			return err
		}
		s.place(mount.Destination, export, below)
	}
	for i, memory := range request.SharedMemory {
		dir, err := s.from.memory.mount(memory)
		if err != nil {
			return err
		}
		spec.Mounts[i].Source = dir
		s.onRelease(func() error { return s.from.memory.release(dir) })
	}
	if slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Source == guestboot.ModulesDir }) {
		if err := modules.Mount(); err != nil {
			return err
		}
	}
	return s.mountDisks(request)
}

func (s *Set) place(destination string, top fileshare.Mount, below []fileshare.Submount) {
	s.Destinations[top.ID] = destination
	for _, m := range below {
		s.Destinations[m.ID] = path.Join(destination, m.Path)
	}
}

// mountTree mounts an export and those below it, and returns the path of the whole.
func (s *Set) mountTree(top fileshare.Mount, below []fileshare.Submount, mount func(fileshare.Mount) (string, error)) (string, error) {
	source, err := mount(top)
	if err != nil || len(below) == 0 {
		return source, err
	}
	tree, err := share.NewTree(source)
	if err != nil {
		return "", err
	}
	s.onRelease(tree.Remove)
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
func (s *Set) restrictRoot(root string, flags protocol.RootFlags) (string, error) {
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
	s.onRelease(tree.Remove)
	if err := unix.MountSetattr(unix.AT_FDCWD, string(tree), 0, &attr); err != nil {
		return "", fmt.Errorf("restrict the root as the host does: %w", err)
	}
	return string(tree), nil
}

func (s *Set) mountShare(export fileshare.Mount) (string, error) {
	tree, err := s.from.share.Mount(export)
	if err == nil {
		s.onRelease(func() error { return s.from.share.Unmount(export, tree) })
	}
	return string(tree), err
}

// mountOverlaid puts a throw-away layer on an export. Only a folder can have one.
func (s *Set) mountOverlaid(export fileshare.Mount) (string, error) {
	lower, err := s.mountShare(export)
	if err != nil || export.Type != unix.S_IFDIR {
		return lower, err
	}
	layer, err := overlay.Mount(lower)
	if err != nil {
		return "", err
	}
	forget := s.from.share.Overlay(export.Export, layer.Merged())
	s.onRelease(func() error { forget(); return layer.Remove() })
	return layer.Merged(), nil
}
