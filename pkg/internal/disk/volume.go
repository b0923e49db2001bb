package disk

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// An image is as large as the file system that it lies on, within these.
	smallestImage, largestImage = 1 << 30, 1 << 40
	// maxFolders bounds the empty folders of a volume that counts as new. An
	// engine copies them there from the container's image.
	maxFolders = 64
)

// ErrUnsuitable is for a volume that is better shared as it is.
var ErrUnsuitable = errors.New("it is shared as it is, and cannot hold overlays")

// Furnish makes sure that a volume has its [protocol.DiskImage]. A guest may be
// changing the volume meanwhile, so the image has no name until it is whole.
func Furnish(volume string) error {
	dir, err := os.OpenFile(volume, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOTDIR) {
		return fmt.Errorf("it is not a directory, so %w", ErrUnsuitable)
	} else if err != nil {
		return err
	}
	defer dir.Close()
	fd, room := int(dir.Fd()), maxFolders
	// In this order, since another container may give it one at any moment.
	isNew := holdsOnlyFolders(dir, &room)
	var stat unix.Stat_t
	if unix.Fstatat(fd, protocol.DiskImage, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG {
		return nil
	}
	if !isNew {
		return fmt.Errorf("it already holds other files, so %w", ErrUnsuitable)
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil {
		return err
	}
	draft, err := unix.Openat(fd, ".", unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("its file system lacks O_TMPFILE, so %w", ErrUnsuitable)
	} else if err != nil {
		return err
	}
	image := os.NewFile(uintptr(draft), protocol.DiskImage)
	defer image.Close()
	size := min(max(int64(fs.Blocks)*fs.Bsize, smallestImage), largestImage)
	if err := formatLasting(image, size&^(1<<20-1)); err != nil {
		return err
	}
	// mke2fs has synced it.
	err = unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", draft), fd, protocol.DiskImage, unix.AT_SYMLINK_FOLLOW)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return dir.Sync()
}

// holdsOnlyFolders tells whether a tree has no file, no mount, and at most room folders.
func holdsOnlyFolders(dir *os.File, room *int) bool {
	names, err := dir.Readdirnames(*room + 1)
	if *room -= len(names); *room < 0 || err != nil && !errors.Is(err, io.EOF) {
		return false
	}
	for _, name := range names {
		fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{
			Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
		})
		if err != nil {
			return false
		}
		inner := os.NewFile(uintptr(fd), name)
		isEmpty := holdsOnlyFolders(inner, room)
		if inner.Close(); !isEmpty {
			return false
		}
	}
	return true
}
