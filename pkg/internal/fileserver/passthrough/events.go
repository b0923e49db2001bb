package passthrough

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
)

// overflowPenalty is how long timeouts stay short after events were missed.
const overflowPenalty = 2 * time.Second

// ownChange describes what the server has just done for the guest, whose kernel
// knows of it. inotify does not say who caused an event, so the events that the
// change must raise are crossed off, and any others are the host's.
type ownChange struct {
	// node had its attributes changed, and perhaps its data; or it was closed.
	node          *node
	wrote, closed bool
	names         []nameChange

	// A write is reported to the directory's watch and then to the file's. inotify
	// merges an event only with an equal one just before it, so while there are
	// both, two writes show as two, unless their events alternate.
	viaDir, viaFile int
}

type nameChange struct {
	place
	mask uint32
}

func (c *ownChange) crossOffName(p place, mask uint32) bool {
	if c == nil {
		return false
	}
	i := slices.Index(c.names, nameChange{p, mask})
	if i >= 0 {
		c.names[i] = nameChange{}
	}
	return i >= 0
}

// crossOff returns the events on n that the change does not explain.
func (c *ownChange) crossOff(n *node, mask uint32, viaDir bool) uint32 {
	if c == nil || c.node != n {
		return mask
	}
	if c.closed {
		return mask &^ unix.IN_CLOSE_WRITE
	}
	if c.wrote && mask&unix.IN_MODIFY != 0 {
		count := &c.viaFile
		if viaDir {
			count = &c.viaDir
		}
		if *count++; *count == 1 {
			mask &^= unix.IN_MODIFY
		}
	}
	return mask &^ unix.IN_ATTRIB
}

// mayHideAWrite reports whether a write by the host could have been merged with
// the change's own.
func (c *ownChange) mayHideAWrite() bool {
	if c == nil || !c.wrote {
		return false
	}
	return c.node.hostWrites || c.node.nlink > 0 && (c.viaDir == 0 || c.viaFile == 0)
}

// readEvents acts on the events that are queued. own may be nil. It takes them
// all before it acts on one: acting is the slow part, and a host that raises
// events faster would otherwise keep the guest's requests waiting.
func (w *worker) readEvents(own *ownChange) {
	events := w.watcher.inotify.Drain()
	w.watcher.handling = true
	for event := range inotify.Decode(events) {
		w.handleEvent(event.InotifyEvent, event.Name, own)
	}
	w.watcher.peeked, w.watcher.handling = nil, false
	w.watcher.drains++
	if own.mayHideAWrite() {
		own.node.distrust()
	}
}

func (w *worker) handleEvent(event unix.InotifyEvent, name string, own *ownChange) {
	if event.Mask&unix.IN_Q_OVERFLOW != 0 {
		w.watcher.calmAt = w.watcher.now() + overflowPenalty
		w.invalidateAll()
		return
	}
	if event.Mask&unix.IN_MOVED_FROM != 0 {
		w.watcher.moved, w.watcher.cookie = w.watcher.moved[:0], event.Cookie
	}
	for _, n := range w.watcher.nodes[event.Wd] {
		p := place{n, name}
		switch {
		case event.Mask&unix.IN_IGNORED != 0:
			if n.unwatch(); n.export.inodes[n.identity] == n {
				n.unlinked() // Otherwise its number may be another file's by now.
			}
			if n.nlink > 0 {
				n.unindex()
				n.invalidate(true)
			}
		case event.Mask&inotify.NameEvents != 0:
			if !own.crossOffName(p, event.Mask&inotify.NameEvents) {
				w.nameChanged(p, event)
			}
		case name == "":
			events := own.crossOff(n, event.Mask, false) & inotify.InodeEvents
			n.changed(events)
			n.logChange(events)
		case n.entries[name] != nil:
			child := n.entries[name]
			events := own.crossOff(child, event.Mask, true) & inotify.InodeEvents
			child.changed(events)
			p.logChange(events|event.Mask&unix.IN_ISDIR, child)
		default:
			if n.export.key.public && event.Mask&unix.IN_ATTRIB != 0 {
				p.expire() // It may be hidden no longer.
				n.invalidate(true)
				n.export.outdate()
			}
			if n.system {
				n.export.distrustSystem() // The replayer must be able to hold the file's opens back.
			}
			p.logChange(event.Mask&(inotify.InodeEvents|unix.IN_ISDIR), nil)
		}
	}
}

// changed acts on what the host did to a node. Closing counts as writing,
// because writes through a mapping raise no event.
func (n *node) changed(mask uint32) {
	if mask != 0 && n.isTrusted() {
		n.export.distrustSystem()
	}
	if mask&unix.IN_MODIFY != 0 {
		n.hostWrites = true
	}
	if mask&unix.IN_CLOSE_WRITE != 0 {
		n.mapped = false
	}
	if mask&unix.IN_ATTRIB != 0 {
		n.alter()
		n.export.outdate() // an overlay has its own copy of owner and mode
	}
	if mask&(unix.IN_MODIFY|unix.IN_CLOSE_WRITE) != 0 {
		n.invalidate(true)
	}
}

// nameChanged acts on a name that the host has made, removed or moved.
func (w *worker) nameChanged(p place, event unix.InotifyEvent) {
	e := p.dir.export
	// Expiring takes the directory's lock, and so waits for a listing in progress.
	former, known := p.dir.entries[p.name]
	if known || p.dir.dataCached {
		p.expire()
	}
	if known {
		e.outdate()
		p.dir.contestedUntil = w.watcher.now() + displacedFor
	}
	p.dir.endSystem()
	p.dir.invalidate(true)
	now := p.peek()
	if old := p.dir.entries[p.name]; old != nil {
		old.invalidate(old.watchID == 0)
		old.movedAway = event.Mask&unix.IN_MOVED_FROM != 0
		// A file that was there before the event has been moved away and back.
		if now == old.identity && (!old.movedAway || old.racedIn == w.watcher.drains) {
			p.logName(event, nil, true)
			return // the guest looked the name up after the change
		}
		if old.displace(); old.kind == unix.S_IFDIR {
			old.noteChange(func(c *hostChange) { c.vacated = p })
		}
	}
	if old := p.clear(); old != nil && event.Mask&unix.IN_MOVED_FROM != 0 {
		w.watcher.moved = append(w.watcher.moved, old)
	} else if old != nil {
		old.removed()
	}
	if linked := e.inodes[now]; linked != nil && linked.watchID == 0 && event.Mask&unix.IN_CREATE != 0 {
		linked.watch()
		linked.invalidate(true)
		if len(linked.links) > 0 && linked.links[0] != p {
			linked.logChange(unix.IN_ATTRIB)
		}
	}
	if event.Mask&unix.IN_MOVED_TO != 0 && event.Cookie == w.watcher.cookie {
		for _, n := range w.watcher.moved {
			if e.knows(n) && e.used.links.get() < e.limits.Nodes {
				p.set(n)
			}
		}
	}
	p.logName(event, former, false)
}

// peek returns the identity of what is at p now: zero if nothing is, or if that
// is not cheap to learn. One look serves all the events of a drain.
func (p place) peek() identity {
	e := p.dir.export
	id, seen := e.watcher.peeked[p]
	if seen || p.dir.file == nil {
		return id
	}
	if st, err := statAt(p.dir.file.fd, p.name); err == nil {
		id = e.identify(&st)
	}
	if e.watcher.peeked == nil {
		e.watcher.peeked = map[place]identity{}
	}
	e.watcher.peeked[p] = id
	return id
}

// removed follows the host's removal of one of the node's names.
func (n *node) removed() {
	if n.file != nil && n.payer() != nil {
		if st, err := n.stat(); err == nil {
			n.noteLinks(&st)
		}
	}
	if n.kind == unix.S_IFDIR || n.nlink == 1 && !n.livesOn() {
		n.unindex()
	}
}

// livesOn reports whether a file that has lost its last known name may have
// another, as after an exchange. A second node for it would give the guest two
// caches of one file. Only its own watch can tell when its number is free.
func (n *node) livesOn() bool {
	if n.watchID == 0 {
		return false
	}
	if n.file == nil {
		return true // until IN_IGNORED says otherwise
	}
	st, err := statAt(n.file.fd, "")
	return err == nil && st.Nlink > 0
}
