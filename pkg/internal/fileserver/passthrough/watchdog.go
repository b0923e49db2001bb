package passthrough

import (
	"sync"
	"time"
)

// watchdog notices that a lane has been in one call for stallAfter, and that it
// has come out again.
type watchdog struct {
	timer *time.Timer
	// mu is held during report, which keeps the reports in order.
	mu            sync.Mutex
	report        func(stalled bool)
	busy, stalled bool
}

func (w *watchdog) start(report func(stalled bool)) {
	w.report = report
	w.timer = stoppedTimer(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy && !w.stalled {
			w.stalled = true
			w.report(true)
		}
	})
}

// begin starts the time, unless it is running.
func (w *watchdog) begin() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.busy {
		w.busy = true
		w.progress()
	}
}

func (w *watchdog) progress() { w.timer.Reset(stallAfter) }

func (w *watchdog) end() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.busy = false
	w.timer.Stop()
	if w.stalled {
		w.stalled = false
		w.report(false)
	}
}
