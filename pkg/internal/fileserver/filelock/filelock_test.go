package filelock

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

func TestWithRange(t *testing.T) {
	type locks = []fuse.Lock
	kind := func(kind uint32) func(start, end int64) fuse.Lock {
		return func(start, end int64) fuse.Lock { return fuse.Lock{Start: start, End: end, Type: kind} }
	}
	r, w, u := kind(unix.F_RDLCK), kind(unix.F_WRLCK), kind(unix.F_UNLCK)
	for name, c := range map[string]struct {
		before locks
		change fuse.Lock
		after  locks
	}{
		"first":   {nil, r(0, 9), locks{r(0, 9)}},
		"split":   {locks{r(0, math.MaxInt64)}, w(3, 4), locks{r(0, 2), w(3, 4), r(5, math.MaxInt64)}},
		"hole":    {locks{w(0, 9)}, u(3, 4), locks{w(0, 2), w(5, 9)}},
		"join":    {locks{w(0, 2), w(5, 9)}, w(3, 4), locks{w(0, 9)}},
		"apart":   {locks{w(0, 1), w(8, 9)}, w(4, 5), locks{w(0, 1), w(4, 5), w(8, 9)}},
		"release": {locks{r(0, 1), w(8, 9)}, u(0, math.MaxInt64), nil},
	} {
		if got := withRange(c.before, c.change); !slices.Equal(got, c.after) {
			t.Errorf("%s: got %v, want %v", name, got, c.after)
		}
	}
}

// file is a path on the host.
type file string

func (f file) OpenForLock(bool) (int, error) {
	return unix.Open(string(f), unix.O_RDWR|unix.O_CREAT, 0o600)
}
func (file) CloseForLock(fd int, _ bool) { _ = unix.Close(fd) }

func set(f *File, owner uint64, kind uint32, at int64, admit func(fuse.Lock) error) error {
	return f.SetRange(&fuse.LockIn{Owner: owner, Lock: fuse.Lock{Type: kind, Start: at, End: at}}, true, admit)
}

func admitAll(fuse.Lock) error { return nil }

func want(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestRangeLimit(t *testing.T) {
	var ranges atomic.Int64
	ranges.Store(maxRanges - 1)
	f := New(file(t.TempDir()+"/f"), &ranges)
	want(t, "the last range", set(f, 1, unix.F_WRLCK, 0, admitAll), nil)
	want(t, "one that joins it", set(f, 1, unix.F_WRLCK, 1, admitAll), nil)
	want(t, "one more", set(f, 1, unix.F_WRLCK, 9, admitAll), unix.ENOLCK)
	f.DropOwner(1)
	want(t, "after a release", set(f, 2, unix.F_WRLCK, 9, admitAll), nil)
}

func TestAReservationLastsWhileTheGuestLocksItsByte(t *testing.T) {
	dir, ranges := file(t.TempDir()), new(atomic.Int64)
	index, database := New(dir+"/index", ranges), New(dir+"/database", ranges)
	otherIndex, otherDatabase := New(dir+"/index", ranges), New(dir+"/database", ranges)
	want(t, "the first user", set(index, 1, unix.F_RDLCK, 5, func(fuse.Lock) error { return index.Reserve(5) }), nil)
	index.Extend(database, 7)
	want(t, "a second one", errors.Join(set(index, 2, unix.F_RDLCK, 5, admitAll), set(database, 2, unix.F_RDLCK, 7, admitAll)), nil)
	index.DropOwner(1)
	want(t, "another guest", set(otherIndex, 1, unix.F_RDLCK, 5, admitAll), unix.EAGAIN)
	want(t, "another guest, on the second file", set(otherDatabase, 1, unix.F_RDLCK, 7, admitAll), unix.EAGAIN)
	index.DropOwner(2)
	want(t, "after the last user", errors.Join(set(otherIndex, 1, unix.F_WRLCK, 5, admitAll), set(otherDatabase, 1, unix.F_RDLCK, 7, admitAll)), nil)
	want(t, "against the read lock that is left", set(otherDatabase, 1, unix.F_WRLCK, 7, admitAll), unix.EAGAIN)
}
