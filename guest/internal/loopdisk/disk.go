// Package loopdisk mounts the file system that lies in a volume as an image. An
// engine in a container needs one, since overlayfs cannot write to FUSE.
package loopdisk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	blockSize = 4096
	mountsDir = "/run/disks"
	// options hand freed blocks back to the host, leave the image's holes alone,
	// and stop all writing when the host has refused some.
	options = "discard,noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro,data_err=abort"
	// newMark is a folder that mke2fs makes, and the first mount removes.
	newMark = "lost+found"
)

// Disks are those of a guest. Containers that mount one volume share its disk.
type Disks struct {
	mu      sync.Mutex // Guards mounted, and each disk's users.
	mounted map[string]*Disk
}

// Disk is a mounted image.
type Disk struct {
	// Dir is where it is mounted, and Device is the kernel's name for it.
	Dir, Device string

	volume      string
	image, root *os.File
	users       int
}

// Mount mounts the image in a shared folder, or counts one more user of it.
func (all *Disks) Mount(volume string) (*Disk, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	d := all.mounted[volume]
	if d == nil {
		d = &Disk{volume: volume}
		if err := d.mount(); err != nil {
			return nil, errors.Join(err, d.unmount())
		}
		if all.mounted == nil {
			all.mounted = map[string]*Disk{}
		}
		all.mounted[volume] = d
	}
	d.users++
	return d, nil
}

// Sync returns when all that was written to any disk is on the host.
func (all *Disks) Sync() (err error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, d := range all.mounted {
		err = errors.Join(err, unix.Syncfs(int(d.root.Fd())))
	}
	return err
}

// Release undoes one Mount, once all that was written is on the host.
func (all *Disks) Release(d *Disk) error {
	err := unix.Syncfs(int(d.root.Fd()))
	all.mu.Lock()
	defer all.mu.Unlock()
	if d.users--; d.users > 0 {
		return err
	}
	delete(all.mounted, d.volume)
	if err == nil {
		d.trim()
	}
	return errors.Join(err, d.unmount())
}

func (d *Disk) mount() (err error) {
	if d.image, err = os.OpenFile(filepath.Join(d.volume, protocol.DiskImage), os.O_RDWR|unix.O_NOFOLLOW, 0); err != nil {
		return err
	}
	// The host holds this lock for us, against other sandboxes.
	if err := unix.Flock(int(d.image.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("another container is using it; stop that one, or give each its own volume")
	} else if err != nil {
		return fmt.Errorf("lock it: %w", err)
	}
	device, err := attach(d.image)
	if err != nil {
		return err
	}
	defer device.Close()
	d.Device = filepath.Base(device.Name())
	dir := filepath.Join(mountsDir, d.Device)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(device.Name(), dir, "ext4", 0, options); err != nil {
		return fmt.Errorf("it does not mount (%w); free space on the volume's disk, repair %s with e2fsck in a container, or remove the volume",
			err, protocol.DiskImage)
	}
	d.Dir = dir
	if d.root, err = os.Open(dir); err != nil {
		return err
	}
	// This fails unless the mark is there, and empty.
	if unix.Rmdir(filepath.Join(dir, newMark)) != nil {
		return nil
	}
	return d.adoptFolders()
}

// adoptFolders moves a new volume's empty folders into the image, whose top gets
// the volume's owner and mode.
func (d *Disk) adoptFolders() error {
	var moved []string
	err := fs.WalkDir(os.DirFS(d.volume), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if name == newMark {
			return fs.SkipDir
		}
		var stat syscall.Stat_t
		from, to := filepath.Join(d.volume, name), filepath.Join(d.Dir, name)
		moved = append(moved, from)
		if err := errors.Join(syscall.Lstat(from, &stat), os.MkdirAll(to, 0o700)); err != nil {
			return err
		}
		return errors.Join(os.Lchown(to, int(stat.Uid), int(stat.Gid)), unix.Chmod(to, stat.Mode&0o7777))
	})
	if err == nil {
		err = unix.Syncfs(int(d.root.Fd()))
	}
	if err != nil {
		return err
	}
	for _, dir := range slices.Backward(moved[1:]) {
		_ = unix.Rmdir(dir) // One that the host has put a file in stays.
	}
	return nil
}

// trim hands back the free blocks that the image still holds: the kernel drops
// the discards that are waiting when it unmounts, or dies. It asks only where
// the image has data, since each of its many empty groups would cost a round trip.
func (d *Disk) trim() {
	const fitrim, groupSize = 0xc0185879, 128 << 20
	for offset := int64(0); ; offset += groupSize {
		data, err := d.image.Seek(offset, unix.SEEK_DATA)
		if err != nil {
			return
		}
		offset = data &^ (groupSize - 1)
		span := struct{ start, length, shortest int64 }{start: offset, length: groupSize}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, d.root.Fd(), fitrim, uintptr(unsafe.Pointer(&span))); errno != 0 {
			return // Only space depends on it.
		}
	}
}

// unmount undoes as much of mount as was done.
func (d *Disk) unmount() (err error) {
	d.root.Close()
	if d.Dir != "" {
		err = unix.Unmount(d.Dir, unix.MNT_DETACH)
	}
	d.image.Close()
	return err
}
