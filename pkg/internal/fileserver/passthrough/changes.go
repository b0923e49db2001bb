package passthrough

import (
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/eventlog"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// lostName marks a node that the host has taken a name from.
const lostName = unix.IN_DELETE_SELF

type (
	changeLog = eventlog.Log[place, *node]
	change    = eventlog.Entry[place, *node]
)

// log returns where the host's changes go. The guest hears once that there are any,
// and fetches them at its own pace.
func (e *export) log() *changeLog {
	if e.changes == nil {
		e.changes = eventlog.New[place, *node](&e.used.changes.Int64)
		e.notices = fileshare.Frame{Kind: fileshare.KindChanged, Export: e.id}.Append(e.notices)
	}
	return e.changes
}

// logChange logs what the node's own watch has reported. Where the server does not
// see opens, nobody could be woken.
func (n *node) logChange(events uint32) {
	if events != 0 && n.export.seesOpens() {
		n.export.log().OnNode(n, events)
	}
}

// logChange logs an event of a directory's watch, which the guest had node for.
func (p place) logChange(events uint32, node *node) {
	if e := p.dir.export; events&^unix.IN_ISDIR != 0 && e.seesOpens() {
		e.log().At(p, p.dir, events, node)
	}
}

// logName logs a name that was made, removed or moved; see [eventlog.Log.Name].
func (p place) logName(event unix.InotifyEvent, former *node, seen bool) {
	e := p.dir.export
	if !e.seesOpens() {
		return
	}
	if isDir := event.Mask & unix.IN_ISDIR; e.revision == saved.FirstRevision {
		switch event.Mask & unix.IN_MOVE {
		case unix.IN_MOVED_FROM:
			event.Mask, former = unix.IN_DELETE|isDir, nil
		case unix.IN_MOVED_TO:
			event.Mask, former = unix.IN_CREATE|unix.IN_MODIFY|unix.IN_CLOSE_WRITE|isDir, nil
		}
	}
	e.log().Name(p, p.dir, event, former, seen)
}
