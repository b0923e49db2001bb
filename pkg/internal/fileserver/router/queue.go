package router

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const (
	// maxQueuedBytes bounds the requests that wait for their workers, and
	// maxStalledBytes those for stalled workers too.
	maxQueuedBytes  = 4 << 20
	maxStalledBytes = 32 << 20
)

// Queue holds the jobs of one worker.
type Queue struct {
	router   *Router
	wake     chan struct{}
	watchdog watchdog

	// turning is held during a turn of the worker, and guards the next two. slow
	// says that the last one was not quick.
	turning sync.Mutex
	turn    func() (open bool)
	slow    bool

	// The router's lock guards the rest.
	jobs   []Job
	weight int
	// writeBacks counts pages of mappings that have arrived and are not yet written.
	writeBacks int
	// barriers are those that wait for this queue.
	barriers []*Barrier
	// stalled says that the worker has been in one job for stallAfter.
	stalled bool
	closed  bool
}

// NewQueue returns a queue that barriers wait for from now on.
func (r *Router) NewQueue() *Queue {
	q := &Queue{router: r, wake: make(chan struct{}, 1)}
	q.watchdog.start(q.setStalled)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queues = append(r.queues, q)
	return q
}

// Close is for a queue that has lost its last route. Its jobs must still be done.
func (q *Queue) Close() {
	q.router.mu.Lock()
	defer q.router.mu.Unlock()
	q.closed = true
	q.router.queues = slices.DeleteFunc(q.router.queues, func(other *Queue) bool { return other == q })
	q.Wake()
}

// Done reports whether the queue is closed and empty.
func (q *Queue) Done() bool {
	q.router.mu.Lock()
	defer q.router.mu.Unlock()
	return q.closed && len(q.jobs) == 0
}

// Wake makes the worker look at state that another goroutine has changed.
func (q *Queue) Wake() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// Woken is ready after a new job or a call of [Queue.Wake].
func (q *Queue) Woken() <-chan struct{} { return q.wake }

// Job is a frame from the guest, with its barrier if it is one.
type Job struct {
	fileshare.Frame
	Barrier *Barrier
}

func (j Job) weight() int {
	const overhead = 128
	return overhead + cap(j.Payload)
}

// Barrier is a sync, a flush or a detach, which is echoed when every worker has
// reached it.
type Barrier struct {
	frame   fileshare.Frame
	waiting int
	// These two are for a detach. passed is closed in place of the echo.
	raised time.Time
	passed chan struct{}
	// Unanswered says that it went by a request that had no reply yet.
	Unanswered atomic.Bool
}

// IsDetachedBy reports whether the guest has yet to come back from a barrier, which may be nil.
func (r *Router) IsDetachedBy(b *Barrier) bool { return b != nil && b == r.detach.Load() }

// largePayloads spares the collector the data of large writes.
var largePayloads = sync.Pool{New: func() any { return new([fileshare.MaxPayload]byte) }}

func newPayload(size int) []byte {
	if size < fileshare.MaxPayload/8 {
		return make([]byte, size)
	}
	return largePayloads.Get().(*[fileshare.MaxPayload]byte)[:size]
}

// enqueue queues a frame. Unless that is a barrier, it returns the queue, which it does not wake.
func (r *Router) enqueue(f fileshare.Frame) (q *Queue, full bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch f.Kind {
	case fileshare.KindSync, fileshare.KindFlush:
		r.raise(&Barrier{frame: f})
	case fileshare.KindDetach:
		b := &Barrier{frame: f, raised: time.Now(), passed: make(chan struct{})}
		r.detach.Store(b)
		r.raise(b)
	default:
		q = cmp.Or(r.routes[f.Export], r.queues[0])
		q.push(Job{Frame: f})
	}
	return q, r.full()
}

func (r *Router) awaitRoom() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.full() {
		r.drained.Wait()
	}
}

// raise needs the router's lock.
func (r *Router) raise(b *Barrier) {
	for _, q := range r.queues {
		if !q.excuses(b) {
			b.waiting++
			q.barriers = append(q.barriers, b)
			q.push(Job{Frame: b.frame, Barrier: b})
			q.Wake()
		}
	}
}

// full leaves out what waits for a stalled worker, of which an honest guest sends
// no more.
func (r *Router) full() bool {
	if r.queued <= maxQueuedBytes {
		return false
	}
	moving := 0
	for _, q := range r.queues {
		if !q.stalled {
			moving += q.weight
		}
	}
	return moving > maxQueuedBytes || r.queued > maxStalledBytes
}

// excuses reports whether b goes on without the queue. No data may be left
// behind, but a file system that hangs must not keep every exec and exit waiting.
func (q *Queue) excuses(b *Barrier) bool {
	excused := q.stalled && (b.frame.Kind != fileshare.KindFlush || q.writeBacks == 0)
	if excused {
		b.Unanswered.Store(true)
	}
	return excused
}

// push needs the router's lock.
func (q *Queue) push(j Job) {
	q.jobs = append(q.jobs, j)
	q.count(j, 1)
}

func (q *Queue) count(j Job, sign int) {
	q.weight += sign * j.weight()
	q.router.queued += sign * j.weight()
	if j.Kind == fileshare.KindMessage && fuse.IsWriteBack(j.Payload) {
		q.writeBacks += sign
	}
}

// Next returns the oldest job, which counts as queued until it is finished.
func (q *Queue) Next() (j Job, ok bool) {
	q.router.mu.Lock()
	defer q.router.mu.Unlock()
	if len(q.jobs) == 0 {
		return j, false
	}
	j, q.jobs[0] = q.jobs[0], j
	q.jobs = q.jobs[1:]
	return j, true
}

// Finish takes a job off the queue's weight. Its payload may be reused.
func (q *Queue) Finish(j Job) {
	q.watchdog.progress()
	q.router.mu.Lock()
	defer q.router.mu.Unlock()
	q.count(j, -1)
	q.router.drained.Signal()
	if cap(j.Payload) == fileshare.MaxPayload {
		largePayloads.Put((*[fileshare.MaxPayload]byte)(j.Payload[:fileshare.MaxPayload]))
	}
}

// Send writes a batch, and then lets the barriers that follow it pass.
func (q *Queue) Send(batch []byte, reached []*Barrier) {
	if q.router.send(batch); len(reached) > 0 {
		q.pass(func(b *Barrier) bool { return slices.Contains(reached, b) })
	}
}

// pass takes the queue out of the barriers that match, and echoes those that
// waited for no other.
func (q *Queue) pass(match func(*Barrier) bool) {
	echoes := NewBatch(nil)
	var detach *Barrier
	q.router.mu.Lock()
	q.barriers = slices.DeleteFunc(q.barriers, func(b *Barrier) bool {
		if !match(b) {
			return false
		}
		if b.waiting--; b.waiting == 0 && b.passed != nil {
			detach = b
		} else if b.waiting == 0 {
			echoes = b.frame.Append(echoes)
		}
		return true
	})
	q.router.mu.Unlock()
	q.router.send(echoes)
	if detach != nil {
		close(detach.passed) // This ends the stream, so it comes last.
	}
}

// setStalled tells the guest which exports to stop or to go on sending to.
func (q *Queue) setStalled(stalled bool) {
	r, kind := q.router, fileshare.KindResumed
	if stalled {
		kind = fileshare.KindStalled
	}
	frames := NewBatch(nil)
	r.mu.Lock()
	q.stalled = stalled
	for id, to := range r.routes {
		if to == q {
			frames = fileshare.Frame{Kind: kind, Export: id}.Append(frames)
		}
	}
	r.drained.Signal()
	r.mu.Unlock()
	r.send(frames)
	q.pass(q.excuses)
}
