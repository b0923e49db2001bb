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
// Each export has its own replayer, so one that hangs holds up no other.
func (r *Relay) changed(id fileshare.ExportID) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	if m := r.mounts[id]; m != nil {
		if m.changed = true; !m.replaying {
			m.replaying = true
			go r.wakeWatchers(id, m)
		}
	}
}

func (r *Relay) wakeWatchers(id fileshare.ExportID, m *mount) {
	// The server knows the replayer by its thread. That ends with this goroutine, so
	// no real call can be taken for a replayed one, however a round has failed.
	runtime.LockOSThread()
	rp := &replayer{path: control.MountPoint(id), buffer: make([]byte, fileshare.ChangesSize)}
	for rest := settleTime; ; {
		time.Sleep(rest)
		r.mountsMu.Lock()
		again := m.changed && r.mounts[id] == m
		m.changed, m.replaying = false, again
		r.mountsMu.Unlock()
		if !again {
			return
		}
		_ = r.rounds.Acquire(context.Background(), 1) // Only a context can make it fail.
		rest = max(settleTime, restFactor*rp.round())
		r.rounds.Release(1)
	}
}

// replayer raises inotify's events by calls that the server only simulates;
// see [fileshare.ReplayBegin]. It ignores their errors, which say that the
// host has changed the name again or that the export is gone.
type replayer struct {
	// path is where the export is mounted, and root is that directory during a round.
	path   string
	root   int
	buffer []byte
}

func (rp *replayer) command(name string) ([]byte, error) {
	n, err := unix.Getxattr(rp.path, name, rp.buffer)
	return rp.buffer[:max(n, 0)], err
}

// round replays the changes so far, and returns what it took to find the watches.
func (rp *replayer) round() (search time.Duration) {
	var st unix.Statx_t
	if _, err := rp.command(fileshare.ReplayBegin); err != nil {
		return 0
	}
	defer func() { _, _ = rp.command(fileshare.ReplayEnd) }()
	if unix.Statx(unix.AT_FDCWD, rp.path, unix.AT_STATX_DONT_SYNC, 0, &st) != nil {
		return 0
	}
	// After the command, so that no watch is missed that is older than a change.
	start := time.Now()
	watched := findWatches(st.Dev_major, st.Dev_minor)
	if search = time.Since(start); len(watched) == 0 {
		return search
	}
	var err error
	if rp.root, err = unix.Open(rp.path, unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return search
	}
	defer unix.Close(rp.root)
	for {
		page, err := rp.command(fileshare.ReplayNext)
		if err != nil || len(page) == 0 {
			return search
		}
		var changes []fileshare.Change
		for c, rest, ok := fileshare.CutChange(page); ok; c, rest, ok = fileshare.CutChange(rest) {
			changes = append(changes, c)
		}
		for i, c := range changes {
			if c.Events == unix.IN_MOVED_TO && i > 0 && isMoveWatched(changes[i-1], c, watched) {
				rp.move(changes[i-1], c)
			} else if c.Events = toRaise(c, watched); c.Events != 0 {
				rp.perform(c)
			}
			if c.Former != 0 && watched[c.Former] != 0 {
				// Newer kernels report a file's end only once no cached name leads to it.
				rp.at(c.Path, func(n name) { _ = n.lookUp() })
			}
		}
	}
}

func isMoveWatched(from, to fileshare.Change, watched watches) bool {
	return watched[from.Dir]&unix.IN_MOVED_FROM|watched[to.Dir]&unix.IN_MOVED_TO|watched[from.Inode]&unix.IN_MOVE_SELF != 0
}

// toRaise returns those of a change's events that are worth raising, but for moves.
func toRaise(c fileshare.Change, watched watches) uint32 {
	wanted := watched[c.Dir] | watched[c.Inode]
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
