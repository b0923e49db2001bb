package transfer

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// writeFile makes a file with no name where it can, so that nothing is left of
// it however the process ends.
func (r *Receiver) writeFile(parent int, name string, change protocol.Change, from Decoder) error {
	const flags = unix.O_WRONLY | unix.O_CLOEXEC
	if r.descriptors != nil && linksUnnamedFiles(parent) {
		// Overlayfs has such files only from Linux 6.10.
		if fd, err := unix.Openat(parent, ".", flags|unix.O_TMPFILE, firstMode(change.Mode)); err == nil {
			return r.fill(fd, change, from, func() error { return r.publish(fd, parent, name, change.ModTime, from) })
		}
	}
	return r.replace(parent, name, from, func(draft string) error {
		fd, err := unix.Openat(parent, draft, flags|unix.O_CREAT|unix.O_EXCL, firstMode(change.Mode))
		if err == nil {
			err = r.fill(fd, change, from, func() error { return nil })
		}
		if err != nil {
			return err
		}
		return setTime(parent, draft, change.ModTime, unix.AT_SYMLINK_NOFOLLOW)
	})
}

// linksUnnamedFiles goes by the file system's type. NFS has no unnamed files, and a
// FUSE server may make one and then fail to link it.
func linksUnnamedFiles(dir int) bool {
	var disk unix.Statfs_t
	return unix.Fstatfs(dir, &disk) == nil && slices.Contains([]int64{
		unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
	}, disk.Type)
}

// fill writes a new file, and closes it after finish.
func (r *Receiver) fill(fd int, change protocol.Change, from Decoder, finish func() error) error {
	file := os.NewFile(uintptr(fd), "the copy")
	var err error
	if change.Size > 0 {
		err = from.Content(file, change.Size)
	}
	if err == nil {
		err = unix.Fchown(fd, r.rules.UID, r.rules.GID)
	}
	if err == nil {
		err = r.setMode(fd, change.Mode) // A change of owner would reduce it.
	}
	if err == nil {
		err = finish()
	}
	return errors.Join(err, file.Close())
}

// publish dates a file that has no name, and gives it one.
func (r *Receiver) publish(fd, parent int, name string, modified time.Time, from Decoder) error {
	descriptors, self := int(r.descriptors.Fd()), strconv.Itoa(fd)
	link := func(name string) error { return unix.Linkat(descriptors, self, parent, name, unix.AT_SYMLINK_FOLLOW) }
	err := setTime(descriptors, self, modified, 0)
	if err == nil {
		err = link(name)
	}
	if errors.Is(err, fs.ErrExist) {
		return r.replace(parent, name, from, link)
	}
	return err
}

func (r *Receiver) writeLink(parent int, name, target string, change protocol.Change, from Decoder) error {
	return r.replace(parent, name, from, func(draft string) error {
		if err := unix.Symlinkat(target, parent, draft); err != nil {
			return err
		}
		if err := unix.Fchownat(parent, draft, r.rules.UID, r.rules.GID, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		return setTime(parent, draft, change.ModTime, unix.AT_SYMLINK_NOFOLLOW)
	})
}

// replace gives a file its name only once it is whole.
func (r *Receiver) replace(parent int, name string, from Decoder, create func(draft string) error) error {
	draft := ".csbx-" + rand.Text()
	// Only the first change, whose parent is r.dir, has a decoder that guards.
	release, err := from.Guard(r.dir, draft)
	if err != nil {
		return err
	}
	defer release()
	if err = create(draft); err == nil {
		err = unix.Renameat(parent, draft, parent, name)
	}
	if err != nil {
		_ = unix.Unlinkat(parent, draft, 0) // It may never have been made.
	}
	return err
}

func setTime(parent int, name string, modified time.Time, flags int) error {
	stamp := unix.Timespec{Sec: modified.Unix(), Nsec: int64(modified.Nanosecond())}
	return unix.UtimesNanoAt(parent, name, []unix.Timespec{stamp, stamp}, flags)
}
