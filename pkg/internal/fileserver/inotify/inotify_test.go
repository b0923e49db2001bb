package inotify

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTooManyEventsCountAsAnOverflow(t *testing.T) {
	for size, want := range map[int64]uint32{1 << 20: 0, 4 * maxEventBytes: unix.IN_Q_OVERFLOW} {
		// Zeros are events that concern nothing.
		queue, err := unix.MemfdCreate("events", unix.MFD_CLOEXEC)
		if err := errors.Join(err, unix.Ftruncate(queue, size)); err != nil {
			t.Fatal(err)
		}
		defer unix.Close(queue)
		again, last := false, Event{}
		in := Instance{fd: queue, buf: make([]byte, 4096), ready: func() { again = true }}
		for event := range Decode(in.Drain()) {
			last = event
		}
		if last.Mask != want || again != (want != 0) {
			t.Errorf("%d bytes end with %#x, and another drain is asked for: %t", size, last.Mask, again)
		}
	}
}
