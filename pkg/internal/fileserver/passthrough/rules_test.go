package passthrough

import (
	"math"
	"slices"
	"testing"
	"time"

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

func TestInodeNumbers(t *testing.T) {
	numbers := inodeNumbers{}
	for _, c := range []struct{ dev, ino, want uint64 }{
		{7, 42, 42}, {8, 42, 1<<48 | 42}, {7, 1<<48 | 42, 2<<48 | 42}, {8, 43, 1<<48 | 43},
	} {
		if got := numbers.of(c.dev, c.ino); got != c.want {
			t.Errorf("device %d, inode %#x: got %#x, want %#x", c.dev, c.ino, got, c.want)
		}
	}
}

func TestPace(t *testing.T) {
	a, start := account{Budget: Budget{BytesPerSecond: 1000}}, time.Unix(1000, 0)
	for _, c := range []struct {
		at   time.Duration
		size int64
		due  time.Time
	}{
		{0, 100, time.Time{}},
		{0, 1000, start.Add(time.Second)},
		{0, 1000, start.Add(2 * time.Second)},
		{time.Hour, 1100, start.Add(time.Hour + time.Second)}, // idle time is not saved up
	} {
		if got := a.pace(c.size, start.Add(c.at)); !got.Equal(c.due) {
			t.Errorf("%d bytes at %v: got %v, want %v", c.size, c.at, got, c.due)
		}
	}
}

func TestAWriteExplainsOneEventOfEachWatch(t *testing.T) {
	written := &node{nlink: 1}
	own := ownChange{node: written, wrote: true}
	var left []uint32
	for _, viaFolder := range []bool{true, false, true, false} {
		left = append(left, own.crossOff(written, unix.IN_MODIFY, viaFolder))
	}
	left = append(left, own.crossOff(&node{}, unix.IN_MODIFY, true))
	if want := []uint32{0, 0, unix.IN_MODIFY, unix.IN_MODIFY, unix.IN_MODIFY}; !slices.Equal(left, want) {
		t.Errorf("got %v, want %v", left, want)
	}
}

func TestTooManyEventsCountAsMissed(t *testing.T) {
	// Zeros are events that concern nothing.
	queue, err := unix.MemfdCreate("events", unix.MFD_CLOEXEC)
	if err == nil {
		err = unix.Ftruncate(queue, 4*maxEventBytes)
	}
	if err != nil {
		t.Fatal(err)
	}
	defer closeFD(queue)
	s := new(Server).newLane()
	s.watcher.fd, s.watcher.buf = queue, make([]byte, 4096)
	if s.readEvents(nil); s.watcher.calmAt == 0 {
		t.Error("the server trusts the guest's caches, though it left events unread")
	}
}

func TestLimitsFitTheDescriptorLimit(t *testing.T) {
	for _, files := range []uint64{128, 1024, 20000, math.MaxUint64} {
		l, err := limitsFor(files, 8192)
		if err != nil || l.CachedDescriptors < 16 || uint64(l.Descriptors+l.CachedDescriptors+maxSyncJobs) >= files {
			t.Errorf("%d files: got %+v, %v", files, l, err)
		}
	}
	if _, err := limitsFor(64, 8192); err == nil {
		t.Error("accepted a limit of 64 files")
	}
}
