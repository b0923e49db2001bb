package passthrough

import (
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// act is a round in which a thread of the guest raises inotify's events for the
// host's changes; see [fileshare.CueBegin]. Nothing here changes the host.
type act struct {
	changeLog
	// thread is the actor, or zero between rounds.
	thread uint32
	// sent counts the changes that the actor has fetched.
	sent int
	// cued is the change that it is acting out.
	cued *change
	// shown says that it has been given the file that it is to remove or move.
	shown bool
	// aside has the directories that it has moved out of the cued change's way.
	aside map[*node]bool
	// parked has the replies that wait until it has closed the cued file.
	parked [][]byte
}

func (a *act) isActor(r *request) bool { return a.thread != 0 && r.PID == a.thread }

// holdsPrograms is true while the actor may have a file open for writing, and so
// would make an execve of it fail.
func (a *act) holdsPrograms() bool { return a.cued != nil && a.cued.events&unix.IN_CLOSE_WRITE != 0 }

func (e *export) endCue() {
	for _, frame := range e.act.parked {
		e.held.add(heldFrame{frame: frame, export: e})
	}
	e.act.cued, e.act.shown, e.act.aside, e.act.parked = nil, false, nil, nil
}

func (e *export) endAct() {
	e.endCue()
	e.used.changes.add(-len(e.act.list))
	e.act = act{}
}

// cue answers for an extended attribute of the lobby.
func (e *export) cue(r *request) error {
	room, name, err := fuse.TakeNamed[fuse.Count](&r.Body)
	switch {
	case err != nil || r.PID == 0 || room.N < fileshare.ChangesSize:
		return unix.ENODATA
	case name == fileshare.CueBegin:
		e.endAct()
		e.act, e.changes, r.ordered = act{changeLog: e.changes, thread: r.PID}, changeLog{}, true
		return nil
	case !e.act.isActor(r):
		return unix.ENODATA
	}
	switch e.endCue(); name {
	case fileshare.CueDone:
		return nil
	case fileshare.CueNext:
		e.sendChanges()
		return nil
	case fileshare.CueEnd:
		e.endAct()
		return nil
	}
	number, err := strconv.ParseUint(strings.TrimPrefix(name, fileshare.CueName), 10, 32)
	if err != nil || number >= uint64(e.act.sent) {
		return unix.ENODATA
	}
	c := e.act.list[number]
	if c.events&nameEvents == 0 && (c.node.isRunning() || e.knows(c.place.dir) && c.place.dir.entries[c.place.name].isRunning()) {
		return unix.ETXTBSY
	}
	e.act.cued, e.act.aside, r.ordered = c, map[*node]bool{}, true
	e.expireNames(c) // or the guest may not ask about them
	return nil
}

func (e *export) expireNames(c *change) {
	for _, p := range [...]place{c.place, c.to} {
		if e.knows(p.dir) {
			p.expireOnce()
		}
	}
}

// sendChanges includes the void ones, so that one request is little work.
func (e *export) sendChanges() {
	const most = 256
	a, start := &e.act, len(e.out)
	for end := min(a.sent+most, len(a.list)); a.sent < end; a.sent++ {
		out := e.out
		for _, c := range e.describe(a.list[a.sent]) {
			c.Number = uint32(a.sent)
			out = c.Append(out)
		}
		if e.trimCache(0); len(out)-start > fileshare.ChangesSize {
			return
		}
		e.out = out
	}
}
