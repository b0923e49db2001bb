// Package mirror makes a container's root and bind mounts the root of its stand-in.
// `nerdctl cp` looks for them in /proc/PID/root, and `podman cp` in the pid's mount
// namespace.
package mirror

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
)

const clone = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC

// Source is a file or directory of the host.
type Source struct {
	Path                string
	Recursive, ReadOnly bool
}

// Mount is one of the container's.
type Mount struct {
	Destination string
	// Source is nil for what only the guest has. Any use of such a mount fails.
	Source *Source
	// Optional is for a destination that need not exist.
	Optional bool
}

// Mirror holds detached copies of a container's mounts.
type Mirror struct {
	root   *os.File
	mounts []Mount
	// trees has the sources, by index in mounts.
	trees map[int]*os.File
}

// New copies the sources. One may lie in another, so it must be called before the guest gets any.
func New(root Source, mounts []Mount) (_ *Mirror, err error) {
	m := &Mirror{mounts: mounts, trees: map[int]*os.File{}}
	if m.root, err = root.detach(); err != nil {
		return nil, err
	}
	for i, mount := range mounts {
		if mount.Source == nil {
			continue
		}
		if m.trees[i], err = mount.Source.detach(); err != nil {
			m.Close()
			return nil, err
		}
	}
	return m, nil
}

func (s Source) detach() (*os.File, error) {
	flags := uint(clone)
	if s.Recursive {
		flags |= unix.AT_RECURSIVE
	}
	fd, err := unix.OpenTree(unix.AT_FDCWD, s.Path, flags)
	if err != nil {
		return nil, &os.PathError{Op: "copy the mount of", Path: s.Path, Err: err}
	}
	// Unless it is private, what is mounted on it would propagate to the host.
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if s.ReadOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := setAll(fd, attr); err != nil {
		unix.Close(fd)
		return nil, &os.PathError{Op: "restrict the mount of", Path: s.Path, Err: err}
	}
	return os.NewFile(uintptr(fd), s.Path), nil
}

func setAll(tree int, attr unix.MountAttr) error {
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
}

// Withhold treats the mount at an index as one that only the guest has.
func (m *Mirror) Withhold(index int) {
	m.trees[index].Close()
	delete(m.trees, index)
}

// Close leaves a mirror that has been shown to end with its mount namespace.
func (m *Mirror) Close() {
	m.root.Close()
	for _, tree := range m.trees {
		tree.Close()
	}
}

// ErrHalfShown is for a failure that could not be undone. After any other, the process has the root that it had.
var ErrHalfShown = errors.New("a part of the container's mounts stays in its stand-in's root")

// Show replaces the root of a confined process that has a mount namespace to itself. The
// mount points must be there.
func (m *Mirror) Show(pid int) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	covers, err := newCovers()
	if err != nil {
		return err
	}
	defer covers.close()
	return thread.Dispose(func() error {
		root := int(m.root.Fd())
		err := steps.InOrder(
			steps.To("unshare the root", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the mount namespace", func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS) }),
			steps.To("enter the container's root", m.root.Chdir),
			steps.To("attach it", func() error { return unix.MoveMount(root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH) }))
		if err != nil {
			return err
		}
		return m.replaceRoot(covers)
	})
}

// replaceRoot starts in m.root, which is attached on top of the process's root.
//
// nerdctl resolves a path and then runs tar on it, in the host's root. A link that the guest
// made in between would lead there, so the process's root follows none. Podman needs links,
// and cannot leave the namespace. It gets a copy on top, which /proc/PID/root does not lead to.
func (m *Mirror) replaceRoot(covers *covers) error {
	root, withLinks := int(m.root.Fd()), -1
	err := steps.InOrder(
		steps.To("mount", func() error { return m.mountAll(covers) }),
		steps.To("copy the mounts", func() (err error) {
			withLinks, err = unix.OpenTree(root, "", clone|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
			return err
		}),
		steps.To("forbid following links", func() error { return setAll(root, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSYMFOLLOW}) }),
		steps.To("pivot", func() error { return unix.PivotRoot(".", ".") }))
	if withLinks >= 0 {
		defer unix.Close(withLinks)
	}
	// On top is now the old root, or after a failure the new one.
	lateErr := unix.Unmount(".", unix.MNT_DETACH)
	if err == nil && lateErr == nil {
		lateErr = move(withLinks, root)
	}
	if lateErr != nil {
		return errors.Join(err, fmt.Errorf("%w: %w", ErrHalfShown, lateErr))
	}
	return err
}

func (m *Mirror) mountAll(covers *covers) error {
	for i, mount := range m.mounts {
		point, err := m.open(mount.Destination)
		if errors.Is(err, errCovered) || mount.Optional && errors.Is(err, unix.ENOENT) {
			continue
		}
		if err == nil {
			err = m.mountOn(point, m.trees[i], covers)
			unix.Close(point)
		}
		if err != nil {
			return fmt.Errorf("%q: %w", mount.Destination, err)
		}
	}
	return nil
}

// open follows the container's links, as the guest did, but never out of its root.
func (m *Mirror) open(path string) (fd int, err error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	// Any rename or mount on the host makes the kernel give up on a path with "..".
	for range 128 {
		if fd, err = unix.Openat2(int(m.root.Fd()), path, &how); err != unix.EAGAIN && err != unix.EINTR {
			break
		}
	}
	return fd, err
}

func (m *Mirror) mountOn(point int, tree *os.File, covers *covers) error {
	var at, root unix.Statx_t
	const flags, mask = unix.AT_EMPTY_PATH | unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE | unix.STATX_MNT_ID
	if err := errors.Join(unix.Statx(point, "", flags, mask, &at), unix.Statx(int(m.root.Fd()), "", flags, mask, &root)); err != nil {
		return err
	}
	switch {
	case at.Mnt_id == root.Mnt_id && at.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0:
		return errors.New("it leads to the root itself")
	case tree == nil:
		return covers.put(point, at.Mode&unix.S_IFMT == unix.S_IFDIR)
	}
	return move(int(tree.Fd()), point)
}

func move(tree, point int) error {
	return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH))
}
