// Package eventlog holds the host's inotify events, in order and in bounded space,
// until they have been raised again for the guest's watchers.
package eventlog

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
)

// MaxEntries bounds the logs that share a count. Past it, each node still gets one.
const MaxEntries = 1 << 13

// Entry is one of the host's events: at a place, or else on a node. P is a name in a
// directory, and N a file. Their zero values stand for none.
type Entry[P, N comparable] struct {
	Events uint32
	// A move has IN_MOVE for its events, and lacks the place that is out of sight.
	Place, To P
	// Node is what the guest had at Place, and Former what it had at the name that was taken.
	Node, Former N
}

// IsMove reports whether the entry stands for a rename.
func (e *Entry[P, N]) IsMove() bool { return e.Events&unix.IN_MOVE != 0 }

// Kind is the type for a file that is no longer there to tell.
func (e *Entry[P, N]) Kind() uint16 {
	if e.Events&unix.IN_ISDIR != 0 {
		return unix.S_IFDIR
	}
	return unix.S_IFREG
}

// Log is the events of one export. A nil one is empty, and can only be read.
type Log[P, N comparable] struct {
	entries []*Entry[P, N]
	count   *atomic.Int64
	// last has the latest entry at each place, and lastOn that on each node.
	last   map[P]*Entry[P, N]
	lastOn map[N]*Entry[P, N]
	// seen has the places of which the guest has been told since their last change.
	seen map[P]bool
	// move waits for the second half that has its cookie.
	move   *Entry[P, N]
	cookie uint32
}

// New returns a log whose entries are counted in count.
func New[P, N comparable](count *atomic.Int64) *Log[P, N] {
	return &Log[P, N]{count: count, last: map[P]*Entry[P, N]{}, lastOn: map[N]*Entry[P, N]{}, seen: map[P]bool{}}
}

// Entries are in order.
func (l *Log[P, N]) Entries() []*Entry[P, N] {
	if l == nil {
		return nil
	}
	return l.entries
}

// Release ends the log, and makes room for others.
func (l *Log[P, N]) Release() {
	if l != nil {
		l.count.Add(-int64(len(l.entries)))
	}
}

func (l *Log[P, N]) full() bool { return l.count.Load() >= MaxEntries }

func isZero[T comparable](v T) bool { return v == *new(T) }

func (l *Log[P, N]) add(e *Entry[P, N]) *Entry[P, N] {
	l.entries = append(l.entries, e)
	l.count.Add(1)
	if !isZero(e.Place) {
		l.last[e.Place] = e
	}
	if !isZero(e.Node) {
		l.lastOn[e.Node] = e
	}
	return e
}

// OnNode logs what a file's own watch has reported.
func (l *Log[P, N]) OnNode(n N, events uint32) {
	switch last := l.lastOn[n]; {
	case last != nil && last.Events&^unix.IN_ISDIR == events: // as a rule by the directory's watch
	case last != nil && isZero(last.Place) && last.Events&inotify.NameEvents == 0 && l.full():
		last.Events |= events
	default:
		l.add(&Entry[P, N]{Node: n, Events: events})
	}
}

// At logs an event of dir's watch, for a place at which the guest had n. It returns
// nil where the log is full, and the directory then counts as modified.
func (l *Log[P, N]) At(p P, dir N, events uint32, n N) *Entry[P, N] {
	if last := l.last[p]; last != nil && (last.Events|events)&inotify.NameEvents == 0 && (last.Events == events || l.full()) {
		last.Events |= events
		return last
	}
	if !l.full() {
		return l.add(&Entry[P, N]{Place: p, Node: n, Events: events})
	}
	if l.OnNode(dir, unix.IN_MODIFY); !isZero(n) && events&inotify.InodeEvents != 0 {
		l.OnNode(n, events&inotify.InodeEvents)
	}
	return nil
}

// Name logs a name that was made, removed or moved. former is what the guest had
// there, and seen says that it knows already what is there now.
func (l *Log[P, N]) Name(p P, dir N, event unix.InotifyEvent, former N, seen bool) {
	if l.last[p] != nil || !l.full() {
		l.seen[p] = seen
	}
	var none Entry[P, N]
	switch move := unix.IN_MOVE | event.Mask&unix.IN_ISDIR; {
	case event.Mask&unix.IN_MOVE == 0:
		if e := l.At(p, dir, event.Mask, none.Node); e != nil {
			e.Former = former
		}
	case event.Mask&unix.IN_MOVED_FROM != 0:
		l.move, l.cookie = l.At(p, dir, move, former), event.Cookie
	case l.move != nil && l.cookie == event.Cookie:
		l.move.To, l.move.Former, l.last[p], l.move = p, former, l.move, nil
	default:
		if e := l.At(p, dir, move, none.Node); e != nil {
			e.Place, e.To, e.Former = none.Place, p, former
		}
	}
}

// MarkSeen notes that the guest is being told what p leads to.
func (l *Log[P, N]) MarkSeen(p P) {
	if l != nil && l.last[p] != nil {
		l.seen[p] = true
	}
}

// Seen reports whether the guest has been told that since p's last change.
func (l *Log[P, N]) Seen(p P) bool { return l != nil && l.seen[p] }
