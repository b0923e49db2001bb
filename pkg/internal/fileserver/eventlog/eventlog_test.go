package eventlog

import (
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMovesArePairedAndRepeatsAreMerged(t *testing.T) {
	l := New[string, string](new(atomic.Int64))
	l.At("a", "dir", unix.IN_MODIFY, "A")
	l.At("a", "dir", unix.IN_MODIFY, "A")
	l.OnNode("A", unix.IN_MODIFY)
	l.Name("a", "dir", unix.InotifyEvent{Mask: unix.IN_MOVED_FROM, Cookie: 1}, "A", false)
	l.Name("b", "dir", unix.InotifyEvent{Mask: unix.IN_MOVED_TO, Cookie: 1}, "B", false)
	l.Name("c", "dir", unix.InotifyEvent{Mask: unix.IN_MOVED_TO, Cookie: 2}, "", false)
	want := []*Entry[string, string]{
		{Events: unix.IN_MODIFY, Place: "a", Node: "A"},
		{Events: unix.IN_MOVE, Place: "a", To: "b", Node: "A", Former: "B"},
		{Events: unix.IN_MOVE, To: "c"},
	}
	if !slices.EqualFunc(l.Entries(), want, func(a, b *Entry[string, string]) bool { return *a == *b }) {
		t.Errorf("got %d other entries", len(l.Entries()))
	}
}
