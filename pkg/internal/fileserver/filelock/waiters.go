package filelock

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The host raises no event when a lock is released, and waiting in the kernel
// would take a thread for each waiter. So they try again, ever less often.
const (
	firstRetry   = time.Millisecond
	slowestRetry = 20 * time.Millisecond
)

const maxWaiters = 1024

// Waiter is a blocking request for a lock.
type Waiter struct {
	Export fileshare.ExportID
	Unique uint64
	File   *File
	In     fuse.LockIn
	// Try fails with EAGAIN while the lock is taken. Reply gets how the wait has ended.
	Try   func() error
	Reply func(error)
}

// Waiters are in order of arrival.
type Waiters struct {
	list []*Waiter
	// Due is when to call [Waiters.Retry], or zero.
	Due   time.Time
	delay time.Duration
}

// Len counts the waiters.
func (ws *Waiters) Len() int { return len(ws.list) }

// Add parks a request, unless there are too many or it could never be granted.
func (ws *Waiters) Add(w *Waiter) error {
	if len(ws.list) >= maxWaiters {
		return unix.ENOLCK
	}
	if ws.deadlocks(w) {
		return unix.EDEADLK
	}
	ws.list = append(ws.list, w)
	ws.Hurry()
	return nil
}

// deadlocks reports whether w would wait for a process that waits for w's. Like
// the kernel, it follows one blocker of each waiter for a few steps.
func (ws *Waiters) deadlocks(w *Waiter) bool {
	for step, next := 0, w; step < 10 && next.In.Flags&fuse.LockFlock == 0; step++ {
		owner, _, ok := next.File.blocker(&next.In)
		if !ok || owner == w.In.Owner {
			return ok
		}
		i := slices.IndexFunc(ws.list, func(o *Waiter) bool { return o.Export == w.Export && o.In.Owner == owner })
		if i < 0 {
			break
		}
		next = ws.list[i]
	}
	return false
}

// Hurry has the waiters try again at once.
func (ws *Waiters) Hurry() {
	if len(ws.list) > 0 {
		ws.Due, ws.delay = time.Now(), firstRetry
	}
}

// Cancel ends the waits that match.
func (ws *Waiters) Cancel(match func(*Waiter) bool, reason unix.Errno) {
	ws.list = slices.DeleteFunc(ws.list, func(w *Waiter) bool {
		if !match(w) {
			return false
		}
		w.Reply(reason)
		return true
	})
}

// Retry has each waiter try once.
func (ws *Waiters) Retry(now time.Time) {
	ws.list = slices.DeleteFunc(ws.list, func(w *Waiter) bool {
		err := w.Try()
		if errors.Is(err, unix.EAGAIN) {
			return false
		}
		w.Reply(err)
		return true
	})
	ws.Due = time.Time{}
	if len(ws.list) > 0 {
		ws.Due, ws.delay = now.Add(ws.delay), min(2*ws.delay, slowestRetry)
	}
}
