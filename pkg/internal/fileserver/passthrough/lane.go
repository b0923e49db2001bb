package passthrough

import (
	"slices"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// lane serves the exports that lie on one file system. Whatever would wait (a
// lock, the write rate, fsync) is parked, so only the file system can hold it up.
type lane struct {
	server *Server
	limits Limits
	used   *usage
	inbox  inbox
	wake   chan struct{}
	guard  watchdog

	// mu guards all below and all that it leads to. It is never held while
	// waiting for the guest, so a stalled guest cannot block Seal or Release.
	mu sync.Mutex
	// exports are those that the guest has mounted.
	exports map[fileshare.ExportID]*export
	// lastID numbers nodes and handles, so that none is ever reused.
	lastID uint64

	out []byte // frames to send
	// notices follow the reply being built, since they may supersede it.
	notices []byte
	batch   noticeBatch
	held    heldFrames
	waiters lockWaiters
	// syncJobs counts the fsync calls that run beside the loop.
	syncJobs int
	// absent counts the names that the guest was told do not exist.
	absent int

	cache    descriptorCache
	watcher  watcher
	cursors  cursors
	chores   chores
	pruneAt  int
	prunedAt time.Time
	// lastDetach is the last such barrier that the lane has reached.
	lastDetach *barrier
}

// startLane needs the server's lock.
func (s *Server) startLane() *lane {
	l := s.newLane()
	l.guard.start(l.setStalled)
	for _, other := range s.lanes {
		other.interrupt() // its share of the descriptor cache shrinks
	}
	s.used.lanes.add(1)
	go l.run()
	return l
}

func (s *Server) newLane() *lane {
	return &lane{
		server:  s,
		limits:  s.limits,
		used:    &s.used,
		wake:    make(chan struct{}, 1),
		exports: map[fileshare.ExportID]*export{},
		lastID:  firstTopID,
		watcher: newWatcher(),
		chores:  newChores(),
	}
}

// share divides a limit among the lanes that have exports.
func (l *lane) share(limit int) int { return limit / max(l.used.lanes.get()-1, 1) }

func (l *lane) run() {
	timer := time.NewTimer(restAfter)
	for {
		again, deadline, done := l.turn()
		if done {
			break
		}
		if again {
			continue
		}
		if deadline.IsZero() {
			timer.Reset(restAfter)
		} else {
			timer.Reset(time.Until(deadline))
		}
		select {
		case <-l.wake:
		case <-timer.C:
			if deadline.IsZero() {
				l.rest()
			}
		}
	}
	l.watcher.close()
	l.used.lanes.add(-1)
}

// turn does what is due and a batch of jobs, and sends what comes of them.
func (l *lane) turn() (again bool, deadline time.Time, done bool) {
	l.guard.begin()
	l.mu.Lock()
	l.out = append(l.out[:0], make([]byte, stampSize)...) // only this goroutine uses it
	reached := l.runDue(time.Now())
	again = l.work()
	out, deadline, hung := l.out, l.deadline(), l.syncJobs >= maxSyncJobs
	idle := len(l.held.frames) == 0 && l.syncJobs == 0
	l.mu.Unlock()
	if !hung {
		l.guard.end()
	}

	if len(out) > stampSize {
		l.server.send(out)
	}
	if len(reached) > 0 {
		l.pass(func(b *barrier) bool { return slices.Contains(reached, b) })
	}
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	return again, deadline, idle && l.inbox.closed && len(l.inbox.jobs) == 0
}

// work reports whether it stopped only to send.
func (l *lane) work() bool {
	const batchBytes, batchJobs = 64 << 10, 64
	for range batchJobs {
		if l.congested() {
			return false
		}
		if len(l.out) >= batchBytes {
			break
		}
		j, ok := l.next()
		if !ok {
			return false
		}
		l.handle(j)
		l.finish(j)
		l.guard.progress()
	}
	return true
}

func (l *lane) handle(j job) {
	defer l.sendNotices()
	switch {
	case j.Kind == fileshare.KindMessage || j.Kind == fileshare.KindAnswered:
		l.handleRequest(j)
	case j.barrier != nil:
		l.closeWritable()
		due := l.held.lastWrite
		if j.Kind != fileshare.KindFlush {
			l.readEvents(nil)
			l.repeatInvalidations()
			l.invalidateAltered()
			l.refreshOverlays(time.Now(), true)
		}
		if j.Kind == fileshare.KindSync {
			due = l.chores.unwatchedUntil
		}
		if j.Kind == fileshare.KindDetach {
			if l.chores.unwatchedUntil.After(due) {
				due = l.chores.unwatchedUntil // A clone's server would not echo an earlier sync.
			}
			if l.lastDetach = j.barrier; l.syncJobs > 0 || len(l.waiters.list) > 0 {
				j.barrier.unanswered.Store(true)
			}
		}
		l.held.add(heldFrame{due: due, barrier: j.barrier})
	case j.export != nil:
		j.export.reset()
	}
}

// rest waits for the next job with no buffers.
func (l *lane) rest() {
	l.mu.Lock()
	l.out, l.notices = nil, append([]byte(nil), l.notices...)
	l.mu.Unlock()
	l.server.shrink.Reset(tidyInterval / 10)
	<-l.wake
}

func (l *lane) sendNotices() {
	l.out = append(l.out, l.notices...)
	l.notices = l.notices[:0]
	l.batch++
}

// congested reports whether so much is parked that requests must wait.
func (l *lane) congested() bool {
	return len(l.held.frames) >= maxHeldFrames || l.held.bytes >= maxHeldBytes || l.syncJobs >= maxSyncJobs
}

// standsStill holds while the guest is detached. The lane then leaves the host's
// changes unread, so that its table stays what the guest has been told.
func (l *lane) standsStill() bool {
	return l.lastDetach != nil && l.lastDetach == l.server.detach.Load()
}

// runDue returns the barriers that follow what it has put out.
func (l *lane) runDue(now time.Time) (barriers []*barrier) {
	if !l.standsStill() {
		l.doChores(now)
	}
	l.trimCache(0)
	l.sendNotices()
	l.out, barriers = l.held.appendDue(l.out, now)
	return barriers
}

func (l *lane) doChores(now time.Time) {
	if l.watcher.ready.Swap(false) {
		l.readEvents(nil)
	}
	if reached(l.chores.due, now) {
		l.chores.due = time.Time{}
		l.closeWritable()
		l.closeDisplaced(now)
		l.collectEmptied()
		l.repeatInvalidations()
		l.requestWriteBack()
	}
	if reached(l.chores.refreshDue, now) {
		l.refreshOverlays(now, false)
	}
	if reached(l.waiters.due, now) {
		l.retryLocks(now)
	}
}

// deadline returns when runDue next has work, or zero.
func (l *lane) deadline() (first time.Time) {
	if l.standsStill() {
		return l.held.next()
	}
	for _, t := range [...]time.Time{l.chores.due, l.chores.refreshDue, l.waiters.due, l.held.next()} {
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

// interrupt makes the lane look at state that another goroutine has changed.
func (l *lane) interrupt() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}
