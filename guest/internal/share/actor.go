package share

import (
	"context"
	"runtime"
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
	a := &actor{path: control.MountPoint(id), buffer: make([]byte, fileshare.ChangesSize)}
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
	// path is where the export is mounted, and root is that directory during a round.
	path   string
	root   int
	buffer []byte
}

func (a *actor) cue(name string) ([]byte, error) {
	n, err := unix.Getxattr(a.path, name, a.buffer)
	return a.buffer[:max(n, 0)], err
}

// round acts out the changes so far, and returns what it took to find the watches.
func (a *actor) round() (search time.Duration) {
	var st unix.Statx_t
	if _, err := a.cue(fileshare.CueBegin); err != nil {
		return 0
	}
	defer func() { _, _ = a.cue(fileshare.CueEnd) }()
	if unix.Statx(unix.AT_FDCWD, a.path, unix.AT_STATX_DONT_SYNC, 0, &st) != nil {
		return 0
	}
	// After the cue, so that no watch is missed that is older than a change.
	start := time.Now()
	watched := findWatches(st.Dev_major, st.Dev_minor)
	if search = time.Since(start); len(watched) == 0 {
		return search
	}
	var err error
	if a.root, err = unix.Open(a.path, unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return search
	}
	defer unix.Close(a.root)
	for {
		page, err := a.cue(fileshare.CueNext)
		if err != nil || len(page) == 0 {
			return search
		}
		var changes []fileshare.Change
		for c, rest, ok := fileshare.CutChange(page); ok; c, rest, ok = fileshare.CutChange(rest) {
			changes = append(changes, c)
		}
		for i, c := range changes {
			if c.Events == unix.IN_MOVED_TO && i > 0 && isMoveWatched(changes[i-1], c, watched) {
				a.move(changes[i-1], c)
			} else if c.Events = toRaise(c, watched); c.Events != 0 {
				a.perform(c)
			}
			if c.Former != 0 && watched[c.Former] != 0 {
				// Newer kernels report a file's end only once no cached name leads to it.
				a.at(c.Path, func(n name) { _ = n.lookUp() })
			}
		}
	}
}

func isMoveWatched(from, to fileshare.Change, watched watches) bool {
	return watched[from.Folder]&unix.IN_MOVED_FROM|watched[to.Folder]&unix.IN_MOVED_TO|watched[from.Inode]&unix.IN_MOVE_SELF != 0
}

// toRaise returns those of a change's events that are worth raising, but for moves.
func toRaise(c fileshare.Change, watched watches) uint32 {
	wanted := watched[c.Folder] | watched[c.Inode]
	// A file's last name takes its watches along, whatever they wait for.
	if watched[c.Inode] != 0 {
		wanted |= unix.IN_DELETE
	}
	events := c.Events & wanted &^ unix.IN_MOVE
	if c.Mode&unix.S_IFMT != unix.S_IFREG {
		events &^= unix.IN_CLOSE_WRITE
	}
	return events
}
