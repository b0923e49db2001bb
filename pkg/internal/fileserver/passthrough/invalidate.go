package passthrough

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// noticeBatch numbers the runs of notices that no reply comes between.
type noticeBatch uint64

// deferredWork is work that waits for tidyInterval, or for the guest's next sync.
type deferredWork struct {
	due time.Time
	// volatile holds nodes that may be stale in the guest with no event to say so.
	volatile map[*node]struct{}
	// expired holds names to expire a second time. The guest's kernel renews a
	// name without a lock, so a reply that it has not yet acted on can undo an
	// expiry that was sent after it. Each has the batch of its last expiry.
	expired map[place]noticeBatch
	// writable holds the nodes that are open for writing with no handle.
	writable map[*node]struct{}
	// recent holds nodes whose names or permissions the host has lately changed.
	recent map[*node]hostChange
	// emptied holds directories that the guest has forgotten, and that have lost a name.
	emptied map[*node]struct{}
	// refreshDue is when the first overlay is to be refreshed.
	refreshDue time.Time
	// unwatchedUntil is when the last short timeout ends in the guest.
	unwatchedUntil time.Time
}

func newDeferred() deferredWork {
	return deferredWork{
		volatile: map[*node]struct{}{},
		expired:  map[place]noticeBatch{},
		writable: map[*node]struct{}{},
		recent:   map[*node]hostChange{},
		emptied:  map[*node]struct{}{},
	}
}

func (c *deferredWork) schedule() {
	if c.due.IsZero() {
		c.due = time.Now().Add(tidyInterval)
	}
}

// timeout returns how long the guest may cache the node's attributes, which it is
// about to be told.
func (n *node) timeout() time.Duration {
	switch {
	case !n.export.request.due.IsZero():
		return 0 // A notice could overtake the reply, which is delayed.
	case !n.reliable():
		n.export.refreshWithin(tidyInterval)
		// The guest starts counting later than this, and in whole ticks.
		n.export.deferred.unwatchedUntil = time.Now().Add(unwatchedTimeout * 3 / 2)
		return unwatchedTimeout
	case n.watchID == 0:
		return dirWatchedTimeout
	}
	return watchedTimeout
}

// reliable reports whether the server can count on hearing of changes to the node.
func (n *node) reliable() bool {
	w := &n.export.watcher
	return n.watched() && w.now() >= w.calmAt
}

func split(d time.Duration) (seconds uint64, nanos uint32) {
	return uint64(d / time.Second), uint32(d % time.Second)
}

// shareData notes that the guest is about to cache some of the node's data.
func (n *node) shareData() {
	n.dataCached = true
	if !n.watched() {
		n.distrust()
	}
}

// distrust has the node invalidated shortly.
func (n *node) distrust() {
	n.export.deferred.volatile[n] = struct{}{}
	n.export.deferred.schedule()
}

// observe records the host's state, and catches changes that raised no event.
func (n *node) observe(st *unix.Statx_t) {
	if n.kind == unix.S_IFREG && n.dataCached && n.differs(st) {
		n.mapped = n.watched()
		n.invalidate(true)
	}
	n.record(st)
}

func (n *node) differs(st *unix.Statx_t) bool {
	return n.size != int64(st.Size) || n.mtime != nanoseconds(st.Mtime)
}

// invalidate drops the guest's copy of the attributes, and of the data if asked.
func (n *node) invalidate(data bool) {
	data = data && n.dataCached
	if !data && !n.attrsCached {
		return
	}
	// The guest's kernel ignores this for an inode that it is still setting up,
	// which it does under the parent's lock. Expiring the name waits for that.
	if n.export.watcher.now()-n.introduced < 10*tidyInterval {
		if n.tops > 0 {
			t := n.topOf()
			n.export.expireName(t.virtualID(len(t.virtualPath)-1), noName)
		}
		if len(n.links) > 0 {
			n.links[0].expire()
		}
	}
	message := fuse.InvalInode{Node: n.id, Offset: -1}
	n.attrsCached = false
	if data {
		message.Offset, n.dataCached = 0, false
	}
	notify(n.export, fuse.NotifyInvalInode, message, "")
}

// expire makes the guest ask about a name again. Unlike a plain invalidation, it
// leaves mounts on and below the name in place. Once in a batch is enough,
// however often the host has changed the name.
func (p place) expire() {
	w := p.dir.export.worker
	last, again := w.deferred.expired[p]
	if again && last == w.batch {
		return
	}
	p.expireOnce()
	if again || len(w.deferred.expired) < maxAbsentNames {
		w.deferred.expired[p] = w.batch
		w.deferred.schedule()
	}
}

// noName is in no directory's cache. Expiring it only waits for the directory's lock.
const noName = "."

func (p place) expireOnce() {
	if p.dir.export.overlaid() {
		p.name = noName
	}
	p.dir.export.expireName(p.dir.id, p.name)
}

func (e *export) expireName(dir uint64, name string) {
	notify(e, fuse.NotifyInvalEntry, fuse.InvalEntry{Parent: dir, NameLen: uint32(len(name)), Flags: fuse.ExpireOnly}, name+"\x00")
}

func notify[T fuse.InvalInode | fuse.InvalEntry](e *export, code int32, message T, tail string) {
	start := len(e.notices)
	b := append(e.notices, make([]byte, fileshare.HeaderSize)...)
	b = append(fuse.Append(fuse.Append(b, fuse.OutHeader{Error: code}), message), tail...)
	frame := b[start:]
	fileshare.PutHeader(frame, fileshare.KindOrdered, e.id)
	binary.NativeEndian.PutUint32(frame[fileshare.HeaderSize:], uint32(len(frame)-fileshare.HeaderSize))
	e.notices = b
}

func (w *worker) repeatInvalidations() {
	for n := range w.deferred.volatile {
		n.invalidate(true)
	}
	clear(w.deferred.volatile)
	for p := range w.deferred.expired {
		if p.dir.export.knows(p.dir) {
			p.expireOnce()
		}
	}
	w.deferred.expired = map[place]noticeBatch{} // clear would keep its memory
}

// invalidateAll is for when events have been lost.
func (w *worker) invalidateAll() {
	for _, e := range w.connected {
		e.outdate()
		e.distrustSystem()
		for _, n := range e.nodes {
			for name := range n.entries {
				place{n, name}.expire()
			}
			n.invalidate(true)
			n.logChange(unix.IN_MODIFY)
		}
	}
}

// expireAbsent makes room to track more names that do not exist. The guest
// never says when it drops one.
func (w *worker) expireAbsent() {
	for _, e := range w.connected {
		e.outdate()
		for _, n := range e.nodes {
			for name, child := range n.entries {
				if p := (place{n, name}); child == nil {
					p.expireOnce()
					p.clear()
				}
			}
		}
	}
}
