package budget

import (
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestPace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := Account{Budget: Budget{BytesPerSecond: 1000}}
		for _, c := range []struct {
			idle time.Duration
			size int64
			wait time.Duration
		}{
			{0, 100, 0},
			{0, 1000, time.Second},
			{0, 1000, 2 * time.Second},
			{time.Hour, 1100, time.Second}, // idle time is not saved up
		} {
			time.Sleep(c.idle)
			if got := max(time.Until(a.Pace(c.size, 1)), 0); got != c.wait {
				t.Errorf("%d bytes after %v: got %v, want %v", c.size, c.idle, got, c.wait)
			}
		}
	})
}

func TestShrinkingGivesBackOnlyWhatWasPaid(t *testing.T) {
	a, own, other := Open(Budget{Bytes: 100}), File{Ino: 1}, File{Ino: 2}
	for i, c := range []struct {
		file   File
		growth Usage
		room   int64
	}{
		{own, Usage{Length: 40}, 60},
		{own, Usage{Blocks: 30, Other: 5}, 55},
		{other, Usage{Length: -1000, Blocks: -1000}, 55},
		{other, Usage{Blocks: 10}, 45},
		{own, Usage{Length: -1000}, 55},
		{own, Usage{Length: math.MaxInt64, Other: math.MaxInt64}, 100 - most},
	} {
		a.Add(c.file, c.growth)
		if room, _ := a.Room(); room != c.room || a.Reserve(max(room, 0)+1) {
			t.Errorf("step %d: there is room for %d, want %d", i, room, c.room)
		}
	}
}

func TestARefusalIsReportedOnceInAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := Open(Budget{})
		got := []bool{a.ShouldReport(1), a.ShouldReport(1), a.ShouldReport(2)}
		time.Sleep(2 * time.Second)
		if got = append(got, a.ShouldReport(2)); !slices.Equal(got, []bool{true, false, true, true}) {
			t.Errorf("got %v", got)
		}
	})
}
