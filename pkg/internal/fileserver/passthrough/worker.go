package passthrough

import (
	"container/list"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/internal/fileserver/filelock"
	"github.com/csbx/csbx/pkg/internal/fileserver/listing"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// worker serves the exports that lie on one file system. Whatever would wait (a
// lock, the write rate, fsync) is parked, so only the file system can hold it up.
type worker struct {
	server *Server
	limits Limits
	used   *usage
	queue  *router.Queue

	// mu guards all below and all that it leads to. It is never held while
	// waiting for the guest, so a stalled guest cannot block Seal or Release.
	mu sync.Mutex
	// exports are those that have a tree, and connected those that the guest has mounted.
	exports, connected map[fileshare.ExportID]*export
	// lastID numbers nodes and handles, so that none is ever reused.
	lastID uint64

	// request is the one being answered. It is here to spare an allocation for each.
	request request
	out     []byte // frames to send
	// notices follow the reply being built, since they may supersede it.
	notices []byte
	// forecasts precede it.
	forecasts []byte
	batch     noticeBatch
	delayed   router.Delayed
	waiters   filelock.Waiters
	// syncJobs counts the fsync calls that run beside the loop.
	syncJobs int
	// absent counts the names that the guest was told do not exist.
	absent int

	// cache lists the descriptors that are not pinned, from the last used.
	cache    list.List
	refunds  refunds
	watcher  watcher
	cursors  listing.Cursors
	deferred deferredWork
	pruneAt  int
	prunedAt time.Time
	// timer is set for timerAt, if that is not zero.
	timer             *time.Timer
	timerAt, lastTurn time.Time
	// lastDetach is the last such barrier that the worker has reached.
	lastDetach *router.Barrier
}

// startWorker needs the server's lock.
func (s *Server) startWorker(queue *router.Queue) *worker {
	w := s.newWorker(queue)
	for _, other := range s.workers {
		other.queue.Wake() // its share of the descriptor cache shrinks
	}
	s.used.workers.add(1)
	go w.run()
	return w
}

func (s *Server) newWorker(queue *router.Queue) *worker {
	return &worker{
		server:    s,
		limits:    s.limits,
		used:      &s.used,
		queue:     queue,
		exports:   map[fileshare.ExportID]*export{},
		connected: map[fileshare.ExportID]*export{},
		lastID:    firstTopID,
		timer:     time.NewTimer(idleAfter),
		refunds:   newRefunds(),
		watcher:   newWatcher(),
		deferred:  newDeferred(),
	}
}

// share divides a limit among the workers that have exports.
func (w *worker) share(limit int) int { return limit / max(w.used.workers.get()-1, 1) }

// run takes the turns that the router does not take itself.
func (w *worker) run() {
	for w.queue.TakeTurn(w.turn) {
		for due := false; !due; {
			select {
			case <-w.queue.Woken():
				due = true
			case <-w.timer.C:
				due = w.ring()
			}
		}
	}
	w.watcher.inotify.Close()
	w.used.workers.add(-1)
}

// turn does what is due and a batch of jobs, and sends what comes of them. It reports
// whether the worker has a future.
func (w *worker) turn() bool {
	w.queue.Begin()
	w.mu.Lock()
	w.out = router.NewBatch(w.out) // Only one turn runs at a time.
	now := time.Now()
	reached := w.runDue(now)
	again := w.work()
	out, hung := w.out, w.syncJobs >= maxSyncJobs
	idle := w.delayed.Next().IsZero() && w.syncJobs == 0
	w.setTimer(now)
	w.mu.Unlock()
	if !hung {
		w.queue.End()
	}
	w.queue.Send(out, reached)
	done := idle && w.queue.Done()
	if again || done {
		w.queue.Wake()
	}
	return !done
}

// setTimer leaves alone one that rings in time, since to set it may wake another thread.
func (w *worker) setTimer(now time.Time) {
	w.lastTurn = now
	at := w.deadline()
	if at.IsZero() {
		at = now.Add(idleAfter)
	}
	if at.Before(w.timerAt) || !now.Before(w.timerAt) {
		w.timerAt = at
		w.timer.Reset(time.Until(at))
	}
}

// work reports whether it stopped only to send.
func (w *worker) work() bool {
	const batchBytes, batchJobs = 64 << 10, 64
	for range batchJobs {
		if w.delayed.Full() || w.syncJobs >= maxSyncJobs {
			return false
		}
		if len(w.out) >= batchBytes {
			break
		}
		j, ok := w.queue.Next()
		if !ok {
			return false
		}
		w.handle(j)
		w.queue.Finish(j)
	}
	return true
}

func (w *worker) handle(j router.Job) {
	switch e := w.exports[j.Export]; {
	case j.Barrier != nil:
		w.reach(j.Kind, j.Barrier)
	case j.Kind != fileshare.KindUnmounted:
		w.handleRequest(e, j.Frame)
	case e != nil:
		e.reset()
	}
	w.sendNotices()
}

// reach queues a barrier, after all that the guest must have had by its echo.
func (w *worker) reach(kind fileshare.Kind, b *router.Barrier) {
	w.closeWritable()
	if kind != fileshare.KindFlush {
		w.readEvents(nil)
		w.repeatInvalidations()
		w.invalidateAltered()
		w.refreshOverlays(time.Now(), true)
	}
	due := w.delayed.LastWrite
	// A detach waits as a sync does too: a clone's server would not echo an earlier one.
	if kind == fileshare.KindSync || kind == fileshare.KindDetach && w.deferred.unwatchedUntil.After(due) {
		due = w.deferred.unwatchedUntil
	}
	if kind == fileshare.KindDetach {
		if w.lastDetach = b; w.syncJobs > 0 || w.waiters.Len() > 0 {
			b.Unanswered.Store(true)
		}
	}
	w.delayed.Add(router.Reply{Due: due, Barrier: b})
}

// ring follows the timer, and reports whether a turn is needed. A worker that has been idle gives up its buffers.
func (w *worker) ring() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timerAt = time.Time{}
	switch idleAt := w.lastTurn.Add(idleAfter); {
	case !w.deadline().IsZero():
		return true
	case time.Now().Before(idleAt):
		w.timerAt = idleAt
		w.timer.Reset(time.Until(idleAt))
	default:
		w.request, w.out, w.notices = request{}, nil, append([]byte(nil), w.notices...)
		w.server.shrink.Reset(tidyInterval / 10)
	}
	return false
}

func (w *worker) sendNotices() {
	w.out = append(w.out, w.notices...)
	w.notices = w.notices[:0]
	w.batch++
}

// standsStill holds while the guest is detached. The worker then leaves the host's
// changes unread, so that its table stays what the guest has been told.
func (w *worker) standsStill() bool { return w.server.router.IsDetachedBy(w.lastDetach) }

// runDue returns the barriers that follow what it has put out.
func (w *worker) runDue(now time.Time) (barriers []*router.Barrier) {
	if !w.standsStill() {
		w.runDeferred(now)
	}
	w.trimCache(0)
	w.sendNotices()
	w.out, barriers = w.delayed.AppendDue(w.out, now)
	return barriers
}

func (w *worker) runDeferred(now time.Time) {
	if w.watcher.ready.Swap(false) {
		w.readEvents(nil)
	}
	if reached(w.deferred.due, now) {
		w.deferred.due = time.Time{}
		w.closeWritable()
		w.forgetRecent(now)
		w.collectEmptied()
		w.repeatInvalidations()
		w.requestWriteBack()
	}
	if reached(w.deferred.refreshDue, now) {
		w.refreshOverlays(now, false)
	}
	if reached(w.waiters.Due, now) {
		w.waiters.Retry(now)
	}
}

// deadline returns when runDue next has work, or zero.
func (w *worker) deadline() (first time.Time) {
	if w.standsStill() {
		return w.delayed.Next()
	}
	for _, t := range [...]time.Time{w.deferred.due, w.deferred.refreshDue, w.waiters.Due, w.delayed.Next()} {
		first = earlier(first, t)
	}
	return first
}

// earlier takes zero for never, as reached does.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func reached(deadline, now time.Time) bool { return !deadline.IsZero() && !now.Before(deadline) }
