package filelock

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// withRange returns ranges after l has been set or cleared in them. Both lists
// are sorted and disjoint, with neighbours of one type joined.
func withRange(ranges []fuse.Lock, l fuse.Lock) []fuse.Lock {
	out := make([]fuse.Lock, 0, len(ranges)+2)
	add := func(next fuse.Lock) {
		if last := len(out) - 1; last >= 0 && out[last].Type == next.Type && out[last].End == next.Start-1 {
			out[last].End = next.End
		} else if next.Type != unix.F_UNLCK {
			out = append(out, next)
		}
	}
	for _, old := range ranges {
		if old.Start < l.Start {
			old.End = min(old.End, l.Start-1)
			add(old)
		}
	}
	add(l)
	for _, old := range ranges {
		if old.End > l.End {
			old.Start = max(old.Start, l.End+1)
			add(old)
		}
	}
	return out
}

func conflicts(a, b fuse.Lock) bool {
	return a.Start <= b.End && b.Start <= a.End && (a.Type == unix.F_WRLCK || b.Type == unix.F_WRLCK)
}

func hostLock(l fuse.Lock) *unix.Flock_t {
	host := &unix.Flock_t{Type: int16(l.Type), Start: l.Start}
	if l.End != math.MaxInt64 {
		host.Len = l.End - l.Start + 1
	}
	return host
}

// IsByte reports whether a lock is on just that byte.
func IsByte(l fuse.Lock, offset int64) bool { return l.Start == offset && l.End == offset }
