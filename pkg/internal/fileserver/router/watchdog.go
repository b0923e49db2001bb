package router

import (
	"sync"
	"time"
)

// stallAfter is how long a file system may take over one request before the rest
// of the sandbox goes on without it.
const stallAfter = 5 * time.Second

// watchdog notices that a worker has been in one call for stallAfter, and that it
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
	w.timer = time.AfterFunc(stallAfter, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy && !w.stalled {
			w.stalled = true
			w.report(true)
		}
	})
}

// Begin says that the worker is busy, unless it was. It must finish a job every
// five seconds, or call [Queue.End], or else it counts as stalled.
func (q *Queue) Begin() {
	w := &q.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.busy {
		w.busy = true
		w.progress()
	}
}

func (w *watchdog) progress() { w.timer.Reset(stallAfter) }

// End says that the worker waits for no file system.
func (q *Queue) End() {
	w := &q.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	w.busy = false
	w.timer.Stop()
	if w.stalled {
		w.stalled = false
		w.report(false)
	}
}
