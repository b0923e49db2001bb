package share

import (
	"context"
	"path"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const (
	// settleTime lets the steps of one save come in one round.
	settleTime = 10 * time.Millisecond
	// A round is followed by a rest of this many times its search for watches.
	restFactor = 10
)

// changed has the guest's watchers woken for the host's changes to an export.
// Each export has its own actor, so one that hangs holds up no other.
func (r *Relay) changed(id fileshare.ExportID) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	if m := r.mounts[id]; m != nil {
		if m.changed = true; !m.acting {
			m.acting = true
			go r.wakeWatchers(id, m)
		}
	}
}

func (r *Relay) wakeWatchers(id fileshare.ExportID, m *mount) {
	// The server knows the actor by its thread. That ends with this goroutine, so
	// no real call can be taken for an act, however a round has failed.
	runtime.LockOSThread()
	a := &actor{root: control.MountPoint(id), unlock: m.unlock, buffer: make([]byte, fileshare.ChangesSize)}
	for rest := settleTime; ; {
		time.Sleep(rest)
		r.mountsMu.Lock()
		again := m.changed && r.mounts[id] == m
		m.changed, m.acting = false, again
		r.mountsMu.Unlock()
		if !again {
			return
		}
		_ = r.stage.Acquire(context.Background(), 1) // Only a context can make it fail.
		rest = max(settleTime, restFactor*a.round())
		r.stage.Release(1)
	}
}

// actor raises inotify's events by calls that the server only pretends to carry
// out; see [fileshare.CueBegin]. It ignores their errors, which say that the
// host has changed the name again or that the export is gone.
type actor struct {
	root   string
	unlock func() error
	buffer []byte
}

func (a *actor) cue(name string) ([]byte, error) {
	n, err := unix.Getxattr(a.root, name, a.buffer)
	return a.buffer[:max(n, 0)], err
}

// round acts out the changes so far, and returns what it took to find the watches.
func (a *actor) round() (search time.Duration) {
	var st unix.Statx_t
	if _, err := a.cue(fileshare.CueBegin); err != nil {
		return 0
	}
	defer func() { _, _ = a.cue(fileshare.CueEnd) }()
	if unix.Statx(unix.AT_FDCWD, a.root, unix.AT_STATX_DONT_SYNC, 0, &st) != nil {
		return 0
	}
	// After the cue, so that no watch is missed that is older than a change.
	start := time.Now()
	watched := findWatches(st.Dev_major, st.Dev_minor)
	if search = time.Since(start); len(watched) == 0 {
		return search
	}
	root, err := a.openRoot()
	if err != nil {
		return search
	}
	defer unix.Close(root)
	for {
		page, err := a.cue(fileshare.CueNext)
		if err != nil || len(page) == 0 {
			return search
		}
		var changes []fileshare.Change
		for c, rest, ok := fileshare.CutChange(page); ok; c, rest, ok = fileshare.CutChange(rest) {
			if watched[c.Former] == 0 {
				c.Former = 0
			}
			if c.Events = toRaise(c, watched); c.Events != 0 || c.Former != 0 {
				changes = append(changes, c)
			}
		}
		for _, c := range changes {
			a.perform(root, c)
		}
	}
}

// toRaise returns those of a change's events that are worth raising.
func toRaise(c fileshare.Change, watched watches) uint32 {
	wanted := watched[c.Folder] | watched[c.Inode]
	if wanted == 0 {
		return 0
	}
	// A file's last name takes its watches along, whatever they wait for.
	if watched[c.Inode] != 0 {
		wanted |= unix.IN_DELETE
	}
	events := c.Events & wanted
	// While the actor has a program open for writing, nobody can run it.
	if c.Mode&unix.S_IFMT != unix.S_IFREG || c.Mode&0o111 != 0 && events&unix.IN_MODIFY != 0 {
		events &^= unix.IN_CLOSE_WRITE
	}
	return events
}

// openRoot returns the root of a mount that the actor's calls can get through.
// For a read-only export that is a copy: every other mount of it stays read-only.
func (a *actor) openRoot() (int, error) {
	if a.unlock == nil {
		return unix.Open(a.root, unix.O_PATH|unix.O_CLOEXEC, 0)
	}
	if err := a.unlock(); err != nil {
		return -1, err
	}
	root, err := unix.OpenTree(unix.AT_FDCWD, a.root, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, err
	}
	err = unix.MountSetattr(root, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	if err != nil {
		_ = unix.Close(root)
	}
	return root, err
}

// makeWritable changes the file system at root, and none of its mounts.
func makeWritable(root string) error {
	config, err := unix.Fspick(unix.AT_FDCWD, root, unix.FSPICK_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(config)
	if err := unix.FsconfigSetFlag(config, "rw"); err != nil {
		return err
	}
	return unix.FsconfigReconfigure(config)
}

// openFolder goes a name at a time, since a path may be longer than PATH_MAX.
func openFolder(root int, path string) (int, error) {
	dir, err := unix.FcntlInt(uintptr(root), unix.F_DUPFD_CLOEXEC, 0)
	for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
		if err != nil {
			break
		}
		parent := dir
		dir, err = unix.Openat2(parent, name, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
		})
		_ = unix.Close(parent)
	}
	return dir, err
}

func (a *actor) perform(root int, c fileshare.Change) {
	folder, name := path.Split(c.Path)
	dir, err := openFolder(root, folder)
	if err != nil {
		return
	}
	defer unix.Close(dir)
	if c.Events&(unix.IN_CREATE|unix.IN_DELETE) != 0 {
		if _, err := a.cue(fileshare.CueName + strconv.FormatUint(uint64(c.Number), 10)); err != nil {
			return
		}
	}
	kind := c.Mode & unix.S_IFMT
	if c.Events&unix.IN_CREATE != 0 && makeName(dir, name, kind) != nil {
		c.Events |= unix.IN_MODIFY // Someone has looked it up meanwhile.
	}
	// Setting both times counts as a change of attributes, and mtime alone as a write.
	now, omit := unix.Timespec{Nsec: unix.UTIME_NOW}, unix.Timespec{Nsec: unix.UTIME_OMIT}
	if c.Events&unix.IN_ATTRIB != 0 {
		_ = unix.UtimesNanoAt(dir, name, []unix.Timespec{now, now}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if c.Events&unix.IN_MODIFY != 0 {
		_ = unix.UtimesNanoAt(dir, name, []unix.Timespec{omit, now}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if c.Events&unix.IN_CLOSE_WRITE != 0 {
		if fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.Close(fd)
		}
	}
	if c.Events&unix.IN_DELETE != 0 {
		flags := 0
		if kind == unix.S_IFDIR {
			flags = unix.AT_REMOVEDIR
		}
		_ = unix.Unlinkat(dir, name, flags)
	}
	if c.Former != 0 {
		// Newer kernels report a file's end only once no cached name leads to it.
		var st unix.Statx_t
		_ = unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW, 0, &st)
	}
}

func makeName(dir int, name string, kind uint32) error {
	switch kind {
	case unix.S_IFDIR:
		return unix.Mkdirat(dir, name, 0)
	case unix.S_IFLNK:
		return unix.Symlinkat(name, dir, name)
	}
	return unix.Mknodat(dir, name, kind, 0)
}
