package passthrough

import (
	"errors"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// act is a round in which a thread of the guest raises inotify's events for the
// host's changes; see [fileshare.CueBegin]. Nothing here changes the host.
type act struct {
	// thread is the actor, or zero between rounds.
	thread  uint32
	changes []*change
	byPlace map[place]*change
	// sent counts the changes that the actor has fetched.
	sent int
	// cued is the name that it is about to make or remove.
	cued *change
	// ghost is the node that it was given for a name that is gone.
	ghost uint64
}

func (a *act) isActor(r *request) bool { return a.thread != 0 && r.PID == a.thread }

func (e *export) endAct() {
	e.used.changes.add(-len(e.act.byPlace))
	e.act = act{}
}

// cue answers for an extended attribute of the lobby.
func (e *export) cue(r *request) error {
	room, name, err := takeNamed[wire.Count](r)
	switch {
	case err != nil || r.PID == 0 || room.N < fileshare.ChangesSize:
		return unix.ENODATA
	case name == fileshare.CueBegin:
		e.endAct()
		e.act.thread, r.ordered = r.PID, true
		e.act.changes, e.act.byPlace = e.takeChanges()
		return nil
	case !e.act.isActor(r):
		return unix.ENODATA
	case name == fileshare.CueNext:
		e.sendChanges()
		return nil
	case name == fileshare.CueEnd:
		e.endAct()
		return nil
	}
	number, err := strconv.ParseUint(strings.TrimPrefix(name, fileshare.CueName), 10, 32)
	if err != nil || number >= uint64(e.act.sent) {
		return unix.ENODATA
	}
	c := e.act.changes[number]
	if e.act.cued, e.act.ghost = c, 0; c.gone {
		// Or the guest may know that the name is missing, and not ask.
		c.expireOnce()
		r.ordered = true
	}
	return nil
}

// sendChanges includes the void ones, so that one request is little work.
func (e *export) sendChanges() {
	const most = 256
	a, start := &e.act, len(e.out)
	for end := min(a.sent+most, len(a.changes)); a.sent < end; a.sent++ {
		c := e.describe(a.changes[a.sent])
		e.trimCache(0)
		c.Number = uint32(a.sent)
		out := c.Append(e.out)
		if len(out)-start > fileshare.ChangesSize {
			return
		}
		e.out = out
	}
}

// pretend answers the actor. It gets the handler only of what does not mutate.
func (e *export) pretend(r *request, op operation) error {
	switch r.Opcode {
	case wire.OpLookup:
		return e.pretendLookup(r)
	case wire.OpSetattr:
		if _, err := r.node.stat(); err != nil {
			return reply(e, wire.AttrOut{Attr: r.node.lastAttr()})
		}
		return e.getattr(r)
	case wire.OpOpen:
		// No handle has the number zero, so nothing can be done with this one.
		return reply(e, wire.OpenOut{Flags: wire.OpenNoFlush | wire.OpenKeepCache})
	case wire.OpMknod, wire.OpMkdir, wire.OpSymlink:
		if c := e.act.cued; c != nil && c.dir == r.node {
			e.act.cued = nil
			n, st, err := e.find(c.place)
			if err != nil {
				return unix.EPERM
			}
			return reply(e, n.entry(c.dir, &st))
		}
	case wire.OpUnlink, wire.OpRmdir:
		if e.act.ghost != 0 {
			e.act.cued, e.act.ghost = nil, 0
			return nil
		}
	}
	if op.mutates {
		return unix.EPERM
	}
	return op.handle(e, r)
}

// pretendLookup shows the cued name as it was before the host changed it. The
// actor holds the folder's lock, and the guest caches neither answer.
func (e *export) pretendLookup(r *request) error {
	peek := *r
	name, err := peek.lastName()
	c := e.act.cued
	if err != nil || c == nil || c.place != (place{r.node, name}) {
		return e.lookup(r)
	}
	switch _, err := c.stat(); {
	case c.gone && errors.Is(err, unix.ENOENT):
		// Not the old node, which the guest would take for removed if it has only moved.
		e.lastID++
		e.act.ghost = e.lastID
		return reply(e, wire.EntryOut{Node: e.act.ghost, AttrSeconds: 1, Attr: wire.Attr{Mode: c.kindOfGone(), Nlink: 1}})
	case !c.gone && !c.seen && err == nil:
		return unix.ENOENT
	}
	e.act.cued = nil
	return e.lookup(r)
}

// alias gives the actor a node that has lost its name, by its number in the lobby.
func (e *export) alias(name string) error {
	id, _ := strconv.ParseUint(name, 10, 64) // No node has the number zero.
	n := e.nodes[id]
	if n == nil || n.lookups == 0 || n.kind == unix.S_IFDIR && !n.isRemoved() {
		return unix.ENOENT
	}
	out := wire.EntryOut{Node: n.id, Attr: n.lastAttr()}
	if st, err := n.stat(); err == nil {
		n.observe(&st)
		out.Attr = n.attr(&st)
	}
	n.lookups++
	return reply(e, out)
}

// lastAttr is for a node that cannot be reached any longer. It is not to be cached.
func (n *node) lastAttr() wire.Attr {
	return wire.Attr{Ino: n.guestInode(), Size: uint64(n.size), Mode: uint32(n.mode), Nlink: 1}
}
