package events

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// diskPause lets a run of writes merge into one record.
	diskPause = 25 * time.Millisecond
	// fastestWrites is in bytes a second, and more than a guest's page cache takes.
	fastestWrites = 8 << 30
	// fullBelow is the free space at which writes start to fail, in bytes.
	fullBelow = 256 << 10
)

// disk notices a full overlay. The kernel announces no ENOSPC, so it looks at
// the free space after writes. A record keeps its file in being until it has
// been handled, so this sees even a file that was deleted and closed at once.
type disk struct {
	watch  *Watch
	writes *source
	// writer is the last process that wrote, named while it was still there.
	writer protocol.Event
}

func (c *Watch) watchDisk() error {
	if c.target.Overlay == "" {
		return nil
	}
	c.disk = &disk{watch: c}
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC)
	if err != nil {
		logrus.WithError(err).Warn("without fanotify, a full overlay is noticed only at exit")
		return nil
	}
	if err := unix.FanotifyMark(fd, unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, unix.FAN_MODIFY|unix.FAN_CLOSE_WRITE, unix.AT_FDCWD, c.target.Overlay); err != nil {
		return errors.Join(fmt.Errorf("watch %s: %w", c.target.Overlay, err), unix.Close(fd))
	}
	c.disk.writes = newSource(fd, &c.watcher.mu, c.disk.pause, c.disk.handle)
	return nil
}

func (d *disk) handle(records []byte) {
	full := d.isFull()
	for len(records) > 0 {
		var record unix.FanotifyEventMetadata
		size, err := binary.Decode(records, binary.NativeEndian, &record)
		if err != nil {
			break
		}
		records = records[size:]
		if record.Fd != unix.FAN_NOFD {
			_ = unix.Close(int(record.Fd))
		}
		// The last record names the writer. A name is read anew each time,
		// since exec changes it.
		if pid := int(record.Pid); len(records) == 0 {
			if command := proc.Command(pid); command != "" || pid != d.writer.PID {
				d.writer = protocol.Event{PID: pid, Command: command}
			}
		}
	}
	if full {
		d.report()
	}
}

// pause ends before the disk can be full. Until then the records keep the blocks of
// deleted files, and a job that has made room must not find that it has none.
func (d *disk) pause() time.Duration {
	var fs unix.Statfs_t
	_ = unix.Statfs(d.watch.target.Overlay, &fs) // One that is gone has no room.
	return min(diskPause, time.Duration(float64(fs.Bavail)*float64(fs.Bsize)/fastestWrites*float64(time.Second)))
}

func (d *disk) isFull() bool {
	var fs unix.Statfs_t
	if unix.Statfs(d.watch.target.Overlay, &fs) != nil {
		return false
	}
	return fs.Bavail*uint64(fs.Bsize) < fullBelow || fs.Files > 0 && fs.Ffree == 0
}

// report emits the event for the first writer only, who filled the disk, and
// for the first of each later run.
func (d *disk) report() {
	if c := d.watch.narrowTo(d.writer.PID); c.counts[protocol.EventDisk] == 0 {
		c.emit(protocol.Event{Kind: protocol.EventDisk, Detail: "overlay", PID: d.writer.PID, Command: d.writer.Command})
	}
}

// failDevice tells the containers that have a device that it has failed.
func (w *Watcher) failDevice(device string) {
	if device == "vda" {
		w.failDisk()
	}
	for c := range w.watches {
		if destination, ok := c.target.Disks[device]; ok {
			c.emit(protocol.Event{Kind: protocol.EventDiskFull, Detail: destination})
		}
	}
}

// failDisk is for a scratch disk that the host could not write to, as when its
// own disk is full. The pages that were lost would read back as zeros, so from
// here on every read and write of the file system fails with EIO.
func (w *Watcher) failDisk() {
	for c := range w.watches {
		if c.disk == nil || c.counts[protocol.EventDiskFull] > 0 {
			continue
		}
		if err := shutDown(c.target.Overlay); err != nil {
			logrus.WithError(err).Warn("cannot shut the scratch disk down")
		}
		c.emit(protocol.Event{Kind: protocol.EventDiskFull})
	}
}

func shutDown(dir string) error {
	const ext4Shutdown, withoutFlush = 0x8004587d, 2
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.IoctlSetPointerInt(int(root.Fd()), ext4Shutdown, withoutFlush)
}

func (d *disk) finish() {
	if d.isFull() {
		d.report()
	}
	if d.writes != nil {
		d.writes.close()
	}
}
