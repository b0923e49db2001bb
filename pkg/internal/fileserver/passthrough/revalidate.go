package passthrough

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Shared files are close-to-open: an open sees all that was finished before it
// began. A notice cannot give that, since word of a change can overtake it on the
// network. So every open asks the server, which reads its events first, and so does
// every path that would not get as far as an open. system.go has the exception.

// nameTimeout returns how long the guest may cache that a name in dir leads to n,
// or with nil that it is missing. A nil dir is a virtual one.
func nameTimeout(dir, n *node) time.Duration {
	switch {
	case dir == nil || n != nil && dir.export.overlaid():
		return forever
	case dir.export.overlaid():
		return dir.timeout()
	case !dir.reliable() || dir.export.watcher.now() < dir.contestedUntil:
		return 0
	case n == nil && !dir.system:
		return 0
	case n != nil && n.kind == unix.S_IFLNK && !n.system:
		// The request that ends a path does not tell which links it went through.
		return 0
	}
	return watchedTimeout
}

// revalidate precedes an open. It fails with ESTALE if the guest may have come to
// the node by names or permissions that no longer hold, and the guest's kernel then
// walks the path afresh. The reply waits until the guest has dropped what is stale.
func (n *node) revalidate(r *request) error {
	e := n.export
	e.readEvents(nil)
	n.invalidateIfUnsure()
	r.ordered = true
	displaced, altered := n.lastOnPath()
	err := e.server.retries.Demand(r.PID, place{}, later(displaced, altered))
	if err != nil {
		e.invalidateAltered()
	}
	return err
}

// revalidateMiss is for a name that is missing. mkdir and its kin make no second try
// after a failed lookup, so this asks for one only if that would find the name. The
// reply cannot wait for notices, which need the directory's lock.
func (p place) revalidateMiss(r *request) error {
	e := p.dir.export
	if e.overlaid() {
		return nil
	}
	e.readEvents(nil)
	return e.server.retries.Demand(r.PID, p, p.foundInReplacement())
}

// foundInReplacement returns when the host replaced a directory above p by one in
// which the rest of the path exists, or else zero.
func (p place) foundInReplacement() time.Time {
	e := p.dir.export
	if len(e.deferred.recent) == 0 {
		return time.Time{}
	}
	var names []string
	for at := range p.upward() {
		names = append(names, at.name)
		if c := e.deferred.recent[at.dir]; e.knows(c.vacated.dir) && c.vacated.leadsTo(names) {
			return c.displaced
		}
	}
	return time.Time{}
}

// leadsTo reports whether a path exists below p, or may by way of a symlink.
// Its names are from the last to the first.
func (p place) leadsTo(names []string) bool {
	fd, err := p.dir.descriptor(pathOnly)
	if err == nil {
		fd, err = openPath(fd, p.name)
	}
	for _, name := range slices.Backward(names) {
		if err != nil {
			break
		}
		dir := fd
		fd, err = openPath(dir, name)
		closeFD(dir)
	}
	if err == nil {
		closeFD(fd)
	}
	return err == nil || errors.Is(err, unix.ENOTDIR)
}

// revalidateCreate is for an open that is about to make a name.
func (p place) revalidateCreate(r *request) error {
	displaced, _ := p.dir.lastOnPath()
	return p.dir.export.server.retries.Demand(r.PID, p, displaced)
}

// invalidateIfUnsure is for a node that may have changed with no event to say so.
func (n *node) invalidateIfUnsure() {
	if _, volatile := n.export.deferred.volatile[n]; volatile || n.mapped || !n.watched() {
		n.invalidate(true)
	}
}

// alter follows the host's change of the node's attributes. The guest's kernel drops
// an answer that an invalidation overtakes, and would refuse an access by the old
// mode. So where it can, the server only expires the node's names at first.
func (n *node) alter() {
	e := n.export
	n.maker = 0
	n.noteChange(func(c *hostChange) { c.altered = time.Now() })
	if n.handles > 0 || n.tops > 0 || len(n.links) == 0 || !e.seesOpens() {
		n.invalidate(false)
		return
	}
	for _, link := range n.links {
		link.expire()
	}
}

func (w *worker) invalidateAltered() {
	for n, c := range w.deferred.recent {
		if !c.altered.IsZero() {
			n.invalidate(false)
		}
	}
}

// lastOnPath returns the host's latest changes to n and the directories above it.
func (n *node) lastOnPath() (displaced, altered time.Time) {
	recent := n.export.deferred.recent
	if len(recent) == 0 {
		return displaced, altered
	}
	displaced, altered = recent[n].displaced, recent[n].altered
	for _, link := range n.links {
		for at := range link.upward() {
			c := recent[at.dir]
			displaced, altered = later(displaced, c.displaced), later(altered, c.altered)
		}
	}
	return displaced, altered
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
