package monitor

import (
	"sync"
	"time"
)

// wallClockGrace is how long a guest has to enforce its wall clock itself.
const wallClockGrace = 30 * time.Second

// wallClock is the host's copy of the first container's limit on its time.
type wallClock struct {
	// overdue is closed when the guest has failed to enforce it.
	overdue chan struct{}
	expire  func()

	mu sync.Mutex // Guards the rest.
	// left is zero for no limit. It was that much at since.
	left  time.Duration
	since time.Time
	timer *time.Timer
}

func newWallClock(limit time.Duration) *wallClock {
	w := &wallClock{overdue: make(chan struct{}), left: limit}
	w.expire = sync.OnceFunc(func() { close(w.overdue) })
	return w
}

func (w *wallClock) run() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.left > 0 && w.timer == nil {
		w.since, w.timer = time.Now(), time.AfterFunc(w.left+wallClockGrace, w.expire)
	}
}

// stop is for while the VM stands still. It returns the time that is left.
func (w *wallClock) stop() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
		w.left, w.timer = max(w.left-time.Since(w.since), time.Nanosecond), nil
	}
	return w.left
}
