package budget

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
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
			if got := max(time.Until(a.Pace(c.size)), 0); got != c.wait {
				t.Errorf("%d bytes after %v: got %v, want %v", c.size, c.idle, got, c.wait)
			}
		}
	})
}

func TestOnlyWhatSucceedsIsChargedAndARefusalIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := Account{Budget: Budget{Bytes: 10}}
		for i, c := range []struct {
			cost         int64
			pid          uint32
			result, want error
			report       bool
		}{
			{10, 1, unix.EIO, unix.EIO, false},
			{6, 1, nil, nil, false},
			{5, 1, nil, unix.ENOSPC, true},
			{4, 1, nil, nil, false},
			{1, 2, nil, unix.ENOSPC, true},
			{1, 2, nil, unix.ENOSPC, false},
		} {
			if report, err := a.Spend(c.cost, c.pid, func() error { return c.result }); !errors.Is(err, c.want) || report != c.report {
				t.Errorf("step %d: got %t, %v", i, report, err)
			}
		}
	})
}
