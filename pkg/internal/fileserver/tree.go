package fileserver

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
)

const cloneFlags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC

// cloneTree makes a mount of the part that is attached nowhere, so that no path
// leads out of it. It holds none of the mounts below the part. Their mount points
// are covered, so that what they hide on the host stays hidden.
func cloneTree(p *part, readOnly bool) (int, error) {
	tree, err := unix.OpenTree(p.fd, "", cloneFlags|unix.AT_EMPTY_PATH)
	if err != nil {
		return -1, err
	}
	// This also makes it private. Until then, a cover would propagate to the host.
	if err := restrict(tree, readOnly); err != nil {
		closeAll(tree)
		return -1, fmt.Errorf("restrict its mount (this takes Linux 5.14 or later): %w", err)
	}
	if len(p.covers) == 0 {
		return tree, nil
	}
	defer closeAll(tree)
	covered := -1
	err = thread.Dispose(func() (err error) {
		covered, err = cover(tree, p.covers)
		return err
	})
	if err != nil {
		return -1, fmt.Errorf("cover the mount points below it: %w", err)
	}
	return covered, nil
}

func restrict(tree int, readOnly bool) error {
	attr := unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NOSYMFOLLOW,
		Propagation: unix.MS_PRIVATE,
	}
	if readOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
}

// cover returns a copy of tree with something empty and read-only on each path.
// Nothing can be mounted on a detached tree before Linux 6.15, so it takes the
// calling thread to a mount namespace of its own.
func cover(tree int, paths []string) (int, error) {
	const stage = "/proc" // any directory that is sure to exist
	err := steps.InOrder(
		steps.To("make a mount namespace", func() error { return unix.Unshare(unix.CLONE_NEWNS) }),
		steps.To("make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }),
		steps.To("mount a tmpfs", func() error { unix.Umask(0); return unix.Mount("cover", stage, "tmpfs", 0, "") }),
		steps.To("make a directory", func() error { return unix.Mkdir(stage+"/directory", 0o755) }),
		steps.To("make a file", func() error { return unix.Mknod(stage+"/file", unix.S_IFREG|0o644, 0) }),
		steps.To("make a mount point", func() error { return unix.Mkdir(stage+"/tree", 0o700) }),
		steps.To("seal the tmpfs", func() error {
			const inert = unix.MS_RDONLY | unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOEXEC
			return unix.Mount("", stage, "", unix.MS_REMOUNT|inert, "")
		}),
		steps.To("attach the tree", func() error {
			return unix.MoveMount(tree, "", unix.AT_FDCWD, stage+"/tree", unix.MOVE_MOUNT_F_EMPTY_PATH)
		}))
	if err != nil {
		return -1, err
	}
	for _, path := range paths {
		if err := coverPoint(tree, path, stage); err != nil {
			return -1, fmt.Errorf("%s: %w", path, err)
		}
	}
	return unix.OpenTree(tree, "", cloneFlags|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
}

func coverPoint(tree int, path, stage string) error {
	point, err := openBeneath(tree, path)
	if err != nil {
		return err
	}
	defer closeAll(point)
	var st unix.Stat_t
	if err := unix.Fstat(point, &st); err != nil {
		return err
	}
	source := stage + "/file"
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		source = stage + "/directory"
	}
	empty, err := unix.OpenTree(unix.AT_FDCWD, source, cloneFlags)
	if err != nil {
		return err
	}
	defer closeAll(empty)
	return unix.MoveMount(empty, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}
