package passthrough

import (
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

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
		e.deferred.refreshDue = earlier(e.deferred.refreshDue, e.lower.due)
	}
}

// refreshOverlays does the rounds that are due, or for a sync all that could be.
func (w *worker) refreshOverlays(now time.Time, sync bool) {
	w.deferred.refreshDue = time.Time{}
	for _, e := range w.connected {
		lower := &e.lower
		if reached(lower.due, now) || sync && !lower.due.IsZero() {
			w.notices = fileshare.Frame{Kind: fileshare.KindPrune, Export: e.id}.Append(w.notices)
			lower.due, lower.delay = time.Time{}, max(lower.delay, tidyInterval)
			if lower.repeat || len(lower.superseded) > 0 {
				lower.due = now.Add(lower.delay)
			}
			lower.delay, lower.repeat = min(2*lower.delay, slowestRefresh), false
		}
		w.deferred.refreshDue = earlier(w.deferred.refreshDue, lower.due)
	}
}
