package passthrough

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// inbox is the part of a lane that the server's lock guards.
type inbox struct {
	jobs   []job
	weight int
	// writeBacks counts pages of mappings that have arrived and are not yet written.
	writeBacks int
	// barriers are those that wait for this lane.
	barriers []*barrier
	// stalled says that the file system has not answered for stallAfter.
	stalled bool
	// closed says that the lane has lost its last export, and gets no more jobs.
	closed bool
}

// job is a frame from the guest, with its export if that exists, or its barrier.
type job struct {
	fileshare.Frame
	export  *export
	barrier *barrier
}

func (j job) weight() int {
	const overhead = 128
	return overhead + cap(j.Payload)
}

// barrier is a sync, a flush or a detach, which is echoed when every lane has
// reached it.
type barrier struct {
	frame   fileshare.Frame
	waiting int
	// These two are for a detach. passed is closed in place of the echo.
	raised time.Time
	passed chan struct{}
	// unanswered says that it went by a request that had no reply yet.
	unanswered atomic.Bool
}

// largePayloads spares the collector the data of large writes.
var largePayloads = sync.Pool{New: func() any { return new([fileshare.MaxPayload]byte) }}

func newPayload(size int) []byte {
	if size < fileshare.MaxPayload/8 {
		return make([]byte, size)
	}
	return largePayloads.Get().(*[fileshare.MaxPayload]byte)[:size]
}

// route queues a frame, and returns when there is room for another.
func (s *Server) route(f fileshare.Frame) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch e := s.exports[f.Export]; {
	case f.Kind == fileshare.KindSync || f.Kind == fileshare.KindFlush:
		s.raise(&barrier{frame: f})
	case f.Kind == fileshare.KindDetach:
		b := &barrier{frame: f, raised: time.Now(), passed: make(chan struct{})}
		s.detach.Store(b)
		s.raise(b)
	case e != nil:
		e.push(job{Frame: f, export: e})
	default:
		s.lanes[noDevice].push(job{Frame: f})
	}
	for s.full() {
		s.drained.Wait()
	}
}

// raise needs the server's lock.
func (s *Server) raise(b *barrier) {
	for _, l := range s.lanes {
		if !l.inbox.excuses(b) {
			b.waiting++
			l.inbox.barriers = append(l.inbox.barriers, b)
			l.push(job{Frame: b.frame, barrier: b})
		}
	}
}

// full leaves out what waits for a stalled lane, of which an honest guest sends
// no more.
func (s *Server) full() bool {
	if s.queued <= maxQueuedBytes {
		return false
	}
	moving := 0
	for _, l := range s.lanes {
		if !l.inbox.stalled {
			moving += l.inbox.weight
		}
	}
	return moving > maxQueuedBytes || s.queued > maxStalledBytes
}

// excuses reports whether b goes on without the lane. No data may be left
// behind, but a file system that hangs must not keep every exec and exit waiting.
func (in *inbox) excuses(b *barrier) bool {
	excused := in.stalled && (b.frame.Kind != fileshare.KindFlush || in.writeBacks == 0)
	if excused {
		b.unanswered.Store(true)
	}
	return excused
}

// push needs the server's lock.
func (l *lane) push(j job) {
	l.inbox.jobs = append(l.inbox.jobs, j)
	l.count(j, 1)
	l.interrupt()
}

func (l *lane) count(j job, sign int) {
	l.inbox.weight += sign * j.weight()
	l.server.queued += sign * j.weight()
	if j.Kind == fileshare.KindMessage && fuse.IsWriteBack(j.Payload) {
		l.inbox.writeBacks += sign
	}
}

// next returns the oldest job, which counts as queued until it is finished.
func (l *lane) next() (j job, ok bool) {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	if len(l.inbox.jobs) == 0 {
		return j, false
	}
	j, l.inbox.jobs[0] = l.inbox.jobs[0], j
	l.inbox.jobs = l.inbox.jobs[1:]
	return j, true
}

func (l *lane) finish(j job) {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	l.count(j, -1)
	l.server.drained.Signal()
	if cap(j.Payload) == fileshare.MaxPayload {
		largePayloads.Put((*[fileshare.MaxPayload]byte)(j.Payload[:fileshare.MaxPayload]))
	}
}

// pass takes the lane out of the barriers that match, and echoes those that
// waited for no other.
func (l *lane) pass(match func(*barrier) bool) {
	echoes := make([]byte, stampSize)
	var detach *barrier
	l.server.mu.Lock()
	l.inbox.barriers = slices.DeleteFunc(l.inbox.barriers, func(b *barrier) bool {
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
	l.server.mu.Unlock()
	if len(echoes) > stampSize {
		l.server.send(echoes)
	}
	if detach != nil {
		close(detach.passed) // This ends the stream, so it comes last.
	}
}

// setStalled tells the guest which exports to stop or to go on sending to.
func (l *lane) setStalled(stalled bool) {
	s, kind := l.server, fileshare.KindResumed
	if stalled {
		kind = fileshare.KindStalled
	}
	frames := make([]byte, stampSize)
	s.mu.Lock()
	l.inbox.stalled = stalled
	for id, e := range s.exports {
		if e.lane == l {
			frames = fileshare.Frame{Kind: kind, Export: id}.Append(frames)
		}
	}
	s.drained.Signal()
	s.mu.Unlock()
	s.send(frames)
	l.pass(l.inbox.excuses)
}
