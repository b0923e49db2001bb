package passthrough

import (
	"time"

	"golang.org/x/sys/unix"
)

// When the host takes a name from a file, the guest goes on using the old node
// until the notice reaches it. A local file system would let such a call finish on
// the old file, so the node keeps its descriptor for a while.

// hostChange is what the host has done to a node within displacedFor.
type hostChange struct {
	// displaced is when it took a name from the node, and altered when it may have
	// changed its owner or permissions.
	displaced, altered time.Time
	// vacated is the old place of such a directory, until the guest has the new one.
	vacated place
}

// noteChange records one.
func (n *node) noteChange(edit func(*hostChange)) {
	c := n.export.deferred.recent[n]
	edit(&c)
	n.export.deferred.recent[n] = c
	n.export.deferred.schedule()
}

// displace follows the host's removal, replacement or move of one of n's names.
func (n *node) displace() {
	e := n.export
	n.noteChange(func(c *hostChange) { c.displaced = time.Now() })
	n.logChange(lostName)
	if n.isTrusted() {
		e.distrustSystem()
	}
	if e.overlaid() {
		e.lower.superseded[n] = struct{}{}
	}
}

// forgetRecent lets go of removed files, whose blocks a descriptor keeps
// allocated. Under an overlay, though, the guest may have them open unannounced.
func (w *worker) forgetRecent(now time.Time) {
	for n, c := range w.deferred.recent {
		if !c.altered.IsZero() && now.Sub(c.altered) >= displacedFor {
			c.altered = time.Time{}
			n.invalidate(false)
		}
		if !c.displaced.IsZero() && now.Sub(c.displaced) >= displacedFor {
			c.displaced, c.vacated = time.Time{}, place{}
			if n.kind == unix.S_IFREG && n.handles == 0 && len(n.links) == 0 && n.export.seesOpens() {
				n.file.close()
			}
		}
		if w.deferred.recent[n] = c; c == (hostChange{}) {
			delete(w.deferred.recent, n)
		} else {
			w.deferred.schedule()
		}
	}
}
