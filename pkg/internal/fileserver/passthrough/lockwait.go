package passthrough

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
	firstLockRetry   = time.Millisecond
	slowestLockRetry = 20 * time.Millisecond
)

// lockWaiter is a blocking lock request that has been parked.
type lockWaiter struct {
	export *export
	handle *handle
	unique uint64
	in     fuse.LockIn
}

type lockWaiters struct {
	list  []*lockWaiter // in order of arrival
	due   time.Time
	delay time.Duration
}

func (ws *lockWaiters) add(w *lockWaiter) error {
	if len(ws.list) >= maxLockWaiters {
		return unix.ENOLCK
	}
	if ws.deadlocks(w) {
		return unix.EDEADLK
	}
	ws.list = append(ws.list, w)
	ws.hurry()
	return errNoReply
}

// deadlocks reports whether w would wait for a process that waits for w's. Like
// the kernel, it follows one blocker of each waiter for a few steps.
func (ws *lockWaiters) deadlocks(w *lockWaiter) bool {
	for step, next := 0, w; step < 10 && next.in.Flags&fuse.LockFlock == 0; step++ {
		owner, _, ok := w.export.blocker(next.handle.node, &next.in)
		if !ok || owner == w.in.Owner {
			return ok
		}
		i := slices.IndexFunc(ws.list, func(o *lockWaiter) bool { return o.export == w.export && o.in.Owner == owner })
		if i < 0 {
			break
		}
		next = ws.list[i]
	}
	return false
}

// hurry has the waiters try again at once.
func (ws *lockWaiters) hurry() {
	if len(ws.list) > 0 {
		ws.due, ws.delay = time.Now(), firstLockRetry
	}
}

func (ws *lockWaiters) cancel(match func(*lockWaiter) bool, reason unix.Errno) {
	ws.list = slices.DeleteFunc(ws.list, func(w *lockWaiter) bool {
		if !match(w) {
			return false
		}
		w.export.replyLater(fileshare.KindMessage, w.unique, reason)
		return true
	})
}

// interruptLock handles a signal in the guest. Other requests run to their end.
func (l *lane) interruptLock(e *export, unique uint64) {
	l.waiters.cancel(func(w *lockWaiter) bool { return w.export == e && w.unique == unique }, unix.EINTR)
}

func (l *lane) retryLocks(now time.Time) {
	ws := &l.waiters
	ws.list = slices.DeleteFunc(ws.list, func(w *lockWaiter) bool {
		err := w.export.tryLock(w.handle, &w.in)
		if errors.Is(err, unix.EAGAIN) {
			return false
		}
		w.export.replyLater(fileshare.KindOrdered, w.unique, err)
		return true
	})
	ws.due = time.Time{}
	if len(ws.list) > 0 {
		ws.due, ws.delay = now.Add(ws.delay), min(2*ws.delay, slowestLockRetry)
	}
}
