package monitor

import (
	"context"
	"errors"
	"math"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// clockSamples is how often a correction measures, since any one round trip
	// may be slow, and so say little.
	clockSamples = 3
	// settleTime starts the growing pauses between corrections after a step. A
	// time that the file server sent before the step may undo the first of them.
	settleTime = time.Second / 4
	// firstPause keeps corrections out of a start, in which the file server's
	// replies bring the time.
	firstPause = protocol.ClockInterval / 4
)

// watchHostClock returns a channel that tells of each step of the host's clock,
// and whether it went back. The end of a suspend is a step forward.
func watchHostClock() (<-chan bool, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_REALTIME, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	timer := os.NewFile(uintptr(fd), "clock")
	never := unix.ItimerSpec{Value: unix.NsecToTimespec(math.MaxInt64)}
	if err := unix.TimerfdSettime(fd, unix.TFD_TIMER_ABSTIME|unix.TFD_TIMER_CANCEL_ON_SET, &never, nil); err != nil {
		timer.Close()
		return nil, os.NewSyscallError("timerfd_settime", err)
	}
	// There is room for a burst, so that each step is measured by itself.
	steps, before := make(chan bool, 16), time.Now()
	go func() {
		for {
			if _, err := timer.Read(make([]byte, 8)); !errors.Is(err, unix.ECANCELED) {
				logrus.Warnf("watch the host's clock: %v", err)
				return
			}
			// Only a step changes the gap between the two clocks in a Time.
			now := time.Now()
			steps <- now.Round(0).Sub(before.Round(0)) < now.Sub(before)
			before = now
		}
	}()
	return steps, nil
}

// keepClock holds the guest's clock to the host's, for good.
func (m *monitor) keepClock(steps <-chan bool) {
	pause, back := firstPause, false
	for {
		select {
		case <-time.After(pause):
		case wentBack := <-steps:
			pause, back = settleTime, back || wentBack
		}
		if err := m.syncClock(back); err != nil {
			logrus.Debugf("correct the guest's clock: %v", err)
		} else if pause = min(4*pause, protocol.ClockInterval); pause == protocol.ClockInterval {
			back = false
		}
	}
}

func (m *monitor) syncClock(stepBack bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), protocol.ClockInterval)
	defer cancel()
	var best protocol.ClockRequest
	// Each call delivers the best sample so far, and takes another.
	for range clockSamples + 1 {
		sent := time.Now()
		guest, err := call(ctx, m, protocol.SyncClock, best)
		if err != nil {
			return err
		}
		now := time.Now()
		if took := now.Sub(sent); best.Monotonic == 0 || took < best.Latest.Sub(best.Earliest) {
			// Both bounds come from one reading, which no step can split.
			best = protocol.ClockRequest{Monotonic: guest.Monotonic, Earliest: now.Add(-took), Latest: now, StepBack: stepBack}
		}
	}
	return nil
}
