package passthrough

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// When the host takes a name from a file, the guest goes on using the old node
// until the notice reaches it. A local file system would let such a call finish on
// the old file, so the node keeps its descriptor for a while.

// displace follows the host's removal, replacement or move of one of n's names.
func (n *node) displace() {
	e := n.export
	e.chores.displaced[n] = time.Now()
	e.chores.schedule()
	n.logChange(lostName)
	if n.isTrusted() {
		e.distrustSystem()
	}
	if e.overlaid() {
		e.lower.superseded[n] = struct{}{}
	}
}

// closeDisplaced lets go of removed files, whose blocks a descriptor keeps
// allocated. Under an overlay, though, the guest may have them open unannounced.
func (l *lane) closeDisplaced(now time.Time) {
	over := func(since time.Time) bool {
		if now.Sub(since) < displacedFor {
			l.chores.schedule()
			return false
		}
		return true
	}
	for n, since := range l.chores.altered {
		if over(since) {
			delete(l.chores.altered, n)
			n.invalidate(false)
		}
	}
	for n, since := range l.chores.displaced {
		if !over(since) {
			continue
		}
		delete(l.chores.displaced, n)
		delete(l.chores.vacated, n)
		if n.kind == unix.S_IFREG && n.handles == 0 && len(n.links) == 0 && n.export.seesOpens() {
			n.file.close()
		}
	}
}

// lowerLayer is the state of an export that lies under an overlay in the guest.
// overlayfs never looks a name up again: once the one below has changed, it fails
// with ESTALE for as long as it remembers it. So no such name is ever expired.
// Instead the guest is told to forget, in both layers, all that it is not using.
type lowerLayer struct {
	due   time.Time
	delay time.Duration
	// repeat asks for one more round, for names that were in use for a moment.
	repeat bool
	// superseded holds displaced nodes that the guest has yet to forget.
	superseded map[*node]struct{}
}

func (e *export) overlaid() bool { return e.key.overlaid }

// outdate has an overlay's names and permissions refreshed shortly. Each round
// empties the guest's cache of the export, so a burst of changes gets just one.
func (e *export) outdate() {
	e.lower.delay, e.lower.repeat = tidyInterval, true
	e.refreshWithin(firstRefresh)
}

func (e *export) refreshWithin(d time.Duration) {
	if e.overlaid() {
		e.lower.due = earlier(e.lower.due, time.Now().Add(d))
		e.chores.refreshDue = earlier(e.chores.refreshDue, e.lower.due)
	}
}

// refreshOverlays does the rounds that are due, or for a sync all that could be.
func (l *lane) refreshOverlays(now time.Time, sync bool) {
	l.chores.refreshDue = time.Time{}
	for _, e := range l.exports {
		lower := &e.lower
		if reached(lower.due, now) || sync && !lower.due.IsZero() {
			l.notices = fileshare.Frame{Kind: fileshare.KindPrune, Export: e.id}.Append(l.notices)
			lower.due, lower.delay = time.Time{}, max(lower.delay, tidyInterval)
			if lower.repeat || len(lower.superseded) > 0 {
				lower.due = now.Add(lower.delay)
			}
			lower.delay, lower.repeat = min(2*lower.delay, slowestRefresh), false
		}
		l.chores.refreshDue = earlier(l.chores.refreshDue, lower.due)
	}
}
