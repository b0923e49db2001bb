package share

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Tree is a mount of a shared directory or file, with the mounts below it in their
// places. Containers that share a source each get their own.
type Tree string

// NewTree starts a tree with the directory top.
func NewTree(top string) (Tree, error) {
	source, err := unix.Open(top, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", fmt.Errorf("open %s: %w", top, err)
	}
	defer unix.Close(source)
	return newTree(source, true, 0)
}

var trees atomic.Uint64

func newTree(source int, isDir bool, flags uint64) (t Tree, err error) {
	path := fmt.Sprint(control.Dir, "/tree", trees.Add(1))
	if isDir {
		err = os.Mkdir(path, 0o700)
	} else {
		err = unix.Mknod(path, unix.S_IFREG, 0)
	}
	if err != nil {
		return "", err
	}
	if err := bind(source, unix.AT_FDCWD, path, flags); err != nil {
		return "", errors.Join(fmt.Errorf("bind it at %s: %w", path, err), os.Remove(path))
	}
	return Tree(path), nil
}

// bind mounts a private copy of source, with further flags, on a path from dir.
func bind(source, dir int, path string, flags uint64) error {
	clone, err := unix.OpenTree(source, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	if err := unix.MountSetattr(clone, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: flags, Propagation: unix.MS_PRIVATE}); err != nil {
		return err
	}
	return unix.MoveMount(clone, "", dir, path, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// openBeneath follows no link, since another container may be changing the directories on the way.
func openBeneath(dir int, path string) (int, error) {
	for {
		fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS})
		if err != unix.EINTR {
			return fd, err
		}
	}
}

// Graft mounts source where m belongs.
func (t Tree) Graft(source string, m fileshare.Submount) error {
	if err := t.graft(source, m); err != nil {
		return fmt.Errorf("mount %s below its bind: %w", m.Path, err)
	}
	return nil
}

func (t Tree) graft(source string, m fileshare.Submount) error {
	top, err := unix.Open(string(t), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(top)
	point, err := openBeneath(top, m.Path)
	if err != nil {
		return err
	}
	defer unix.Close(point)
	from, err := unix.Open(source, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(from)
	var flags uint64
	if m.NoExec {
		flags |= unix.MOUNT_ATTR_NOEXEC
	}
	if m.NoSetuid {
		flags |= unix.MOUNT_ATTR_NOSUID
	}
	return bind(from, point, "", flags)
}

// Remove takes the tree down. Copies that containers have made of it stay.
func (t Tree) Remove() error {
	if err := unix.Unmount(string(t), unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", t, err)
	}
	return os.Remove(string(t))
}
