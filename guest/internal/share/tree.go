package share

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Tree is a folder that holds an export, with the mounts below it in their
// places. Containers that share the export each get their own.
type Tree string

// NewTree starts a tree with the folder top.
func NewTree(top string) (Tree, error) {
	dir, err := os.MkdirTemp(control.Dir, "tree")
	if err != nil {
		return "", err
	}
	if err := unix.Mount(top, dir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return "", errors.Join(fmt.Errorf("bind %s: %w", top, err), os.Remove(dir))
	}
	return Tree(dir), nil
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
	// Another container may be changing the folders on the way.
	point, err := unix.Openat2(top, m.Path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return err
	}
	defer unix.Close(point)
	clone, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	attr := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	if m.NoExec {
		attr.Attr_set |= unix.MOUNT_ATTR_NOEXEC
	}
	if m.NoSetuid {
		attr.Attr_set |= unix.MOUNT_ATTR_NOSUID
	}
	if err := unix.MountSetattr(clone, "", unix.AT_EMPTY_PATH, &attr); err != nil {
		return err
	}
	return unix.MoveMount(clone, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// Remove takes the tree down. Copies that containers have made of it stay.
func (t Tree) Remove() error {
	if err := unix.Unmount(string(t), unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", t, err)
	}
	return os.Remove(string(t))
}
