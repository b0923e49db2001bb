package share

import (
	"path"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// tries bounds the attempts at one event. One fails if another process looks the
// name up at the same moment.
const tries = 4

// name is a name in an open directory.
type name struct {
	dir  int
	base string
}

func (n name) lookUp() error {
	var st unix.Statx_t
	return unix.Statx(n.dir, n.base, unix.AT_SYMLINK_NOFOLLOW, 0, &st)
}

var ownNames atomic.Uint64

// ownName returns a new one of the names that only the replayer finds.
func ownName(prefix string) string { return prefix + strconv.FormatUint(ownNames.Add(1), 10) }

// at calls f if the path's directory is there. It goes a name at a time, since a
// path may be longer than PATH_MAX.
func (rp *replayer) at(file string, f func(name)) {
	dirs, base := path.Split(file)
	dir, err := unix.FcntlInt(uintptr(rp.root), unix.F_DUPFD_CLOEXEC, 0)
	for next := range strings.FieldsFuncSeq(dirs, func(r rune) bool { return r == '/' }) {
		if err != nil {
			break
		}
		parent := dir
		dir, err = openBeneath(parent, next)
		_ = unix.Close(parent)
	}
	if err == nil {
		defer unix.Close(dir)
		f(name{dir, base})
	}
}

func (rp *replayer) announce(c fileshare.Change) error {
	_, err := rp.command(fileshare.ReplayStep + strconv.FormatUint(uint64(c.Number), 10))
	return err
}

func (rp *replayer) done() { _, _ = rp.command(fileshare.ReplayDone) }

func isDir(c fileshare.Change) bool { return c.Mode&unix.S_IFMT == unix.S_IFDIR }

// changeNames makes a call that adds, removes or moves the names, and reports
// whether it went through.
func (rp *replayer) changeNames(c fileshare.Change, call func() error, names ...name) (ok bool) {
	for try := 0; try < tries && !ok && rp.announce(c) == nil; try++ {
		for range names {
			if isDir(c) {
				_ = name{rp.root, ownName(fileshare.NameAside)}.lookUp()
			}
		}
		ok = call() == nil
	}
	if !ok || isDir(c) {
		rp.done()
		for _, n := range names {
			_ = n.lookUp() // This brings back what was moved aside.
		}
	}
	return ok
}

func (rp *replayer) move(from, to fileshare.Change) {
	if from.Path == "" {
		from.Path = ownName(fileshare.NameMovedIn)
	}
	if to.Path == "" {
		to.Path = ownName(fileshare.NameMovedOut)
	}
	rp.at(from.Path, func(source name) {
		rp.at(to.Path, func(target name) {
			rename := func() error {
				if isDir(from) {
					_ = source.lookUp() // Within a rename the kernel cannot fetch it from another directory.
				}
				return unix.Renameat(source.dir, source.base, target.dir, target.base)
			}
			if !rp.changeNames(from, rename, target, source) {
				target.touch(unix.IN_MODIFY)
			}
		})
	})
}

func (rp *replayer) perform(c fileshare.Change) {
	rp.at(c.Path, func(n name) {
		if c.Events&unix.IN_CREATE != 0 && !rp.changeNames(c, func() error { return n.make(c.Mode & unix.S_IFMT) }, n) {
			c.Events |= unix.IN_MODIFY
		}
		if c.Events&(unix.IN_ATTRIB|unix.IN_MODIFY|unix.IN_CLOSE_WRITE) != 0 {
			rp.changeFile(c, n)
		}
		if c.Events&unix.IN_DELETE == 0 {
			return
		}
		if c.Dir == 0 {
			_ = n.remove(isDir(c)) // The name is the replayer's own.
		} else {
			rp.changeNames(c, func() error { return n.remove(isDir(c)) }, n)
		}
	})
}

func (rp *replayer) changeFile(c fileshare.Change, n name) {
	// While the replayer has a program open for writing, nobody could run it.
	closesProgram := c.Events&unix.IN_CLOSE_WRITE != 0 && c.Mode&0o111 != 0
	if c.Inode == 0 || closesProgram {
		if rp.announce(c) != nil {
			c.Events &^= unix.IN_CLOSE_WRITE
		}
		defer rp.done()
	}
	n.touch(c.Events)
}

func (n name) touch(events uint32) {
	// Setting both times counts as a change of attributes, and mtime alone as a write.
	now, omit := unix.Timespec{Nsec: unix.UTIME_NOW}, unix.Timespec{Nsec: unix.UTIME_OMIT}
	if events&unix.IN_ATTRIB != 0 {
		_ = unix.UtimesNanoAt(n.dir, n.base, []unix.Timespec{now, now}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if events&unix.IN_MODIFY != 0 {
		_ = unix.UtimesNanoAt(n.dir, n.base, []unix.Timespec{omit, now}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if events&unix.IN_CLOSE_WRITE != 0 {
		if fd, err := unix.Openat(n.dir, n.base, unix.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.Close(fd)
		}
	}
}

func (n name) make(kind uint32) error {
	switch kind {
	case unix.S_IFDIR:
		return unix.Mkdirat(n.dir, n.base, 0)
	case unix.S_IFLNK:
		return unix.Symlinkat(n.base, n.dir, n.base)
	}
	return unix.Mknodat(n.dir, n.base, kind, 0)
}

func (n name) remove(isDir bool) error {
	if isDir {
		return unix.Unlinkat(n.dir, n.base, unix.AT_REMOVEDIR)
	}
	return unix.Unlinkat(n.dir, n.base, 0)
}
