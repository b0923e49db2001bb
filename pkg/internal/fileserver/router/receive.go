package router

import (
	"bufio"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const (
	// quickTurn is the longest turn after which the receiver takes the worker's next one.
	quickTurn = time.Millisecond
	// reliefAfter is the least, and half the most, that a turn can keep the stream unread.
	reliefAfter = 5 * time.Millisecond
)

// receiver reads the stream. To wake a worker's thread costs more than most requests do, so
// it takes the worker's turn itself. If that lasts, another goroutine goes on reading.
type receiver struct {
	*Router
	in    *bufio.Reader
	ended chan error
	// filled are the queues that have got jobs since the last turns.
	filled []*Queue

	relief *time.Timer
	// mu guards the rest. turns counts their beginnings and ends, so it is odd during
	// one. It stood at seen when the timer last looked.
	mu          sync.Mutex
	turns, seen uint64
	watching    bool
}

// receive yields the error that has ended the reading.
func (r *Router) receive(s *stream) <-chan error {
	rc := &receiver{Router: r, in: bufio.NewReaderSize(s, 64<<10), ended: make(chan error, 1)}
	rc.relief = time.AfterFunc(time.Hour, rc.relieve)
	rc.relief.Stop()
	go rc.run()
	return rc.ended
}

func (r *receiver) run() {
	for {
		if !r.hasFrame() && !r.takeTurns() {
			return
		}
		if err := r.readFrame(); err != nil {
			r.wakeFilled()
			r.ended <- err
			return
		}
	}
}

// hasFrame reports whether a frame can be read with no wait.
func (r *receiver) hasFrame() bool {
	if r.in.Buffered() < fileshare.HeaderSize {
		return false
	}
	header, _ := r.in.Peek(fileshare.HeaderSize)
	_, size, _ := fileshare.ParseHeader(header)
	return r.in.Buffered() >= fileshare.HeaderSize+size
}

func (r *receiver) readFrame() error {
	header, err := r.in.Peek(fileshare.HeaderSize)
	if err != nil {
		return err
	}
	f, size, err := fileshare.ParseHeader(header)
	if err != nil {
		return err
	}
	_, _ = r.in.Discard(len(header))
	f.Payload = newPayload(size)
	if _, err := io.ReadFull(r.in, f.Payload); err != nil {
		return err
	}
	if err := checkFrame(f); err != nil {
		return err
	}
	q, full := r.enqueue(f)
	if q != nil && !slices.Contains(r.filled, q) {
		r.filled = append(r.filled, q)
	}
	if full {
		r.wakeFilled()
		r.awaitRoom()
	}
	if f.Kind == fileshare.KindDetach {
		return ErrDetached
	}
	return nil
}

func (r *receiver) wakeFilled() {
	for _, q := range r.filled {
		q.Wake()
	}
	r.filled = r.filled[:0]
}

// takeTurns reports whether this goroutine is still the one that reads.
func (r *receiver) takeTurns() bool {
	for len(r.filled) > 0 {
		q := r.filled[0]
		r.filled = slices.Delete(r.filled, 0, 1)
		if !q.turning.TryLock() {
			q.Wake()
			continue
		}
		if q.turn == nil || q.slow {
			q.turning.Unlock()
			q.Wake()
			continue
		}
		mine := r.begin()
		q.timedTurn()
		if q.turning.Unlock(); !r.end(mine) {
			return false
		}
	}
	return true
}

func (r *receiver) begin() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.watching {
		r.watching = true
		r.relief.Reset(reliefAfter)
	}
	r.turns++
	return r.turns
}

// end reports whether the turn had not been ended yet.
func (r *receiver) end(turn uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.turns != turn {
		return false
	}
	r.turns++
	return true
}

// relieve is the timer's, which runs only while there are turns.
func (r *receiver) relieve() {
	r.mu.Lock()
	turn, moving := r.turns, r.turns != r.seen
	if r.seen, r.watching = turn, moving; moving {
		r.relief.Reset(reliefAfter)
	}
	r.mu.Unlock()
	if !moving && turn%2 == 1 && r.end(turn) {
		r.run()
	}
}

// TakeTurn runs turn, which does some of the queue's jobs, and wakes the queue if it leaves any. From
// then on the router may call it in place of waking the queue, until a call returns false.
func (q *Queue) TakeTurn(turn func() (open bool)) (open bool) {
	q.turning.Lock()
	defer q.turning.Unlock()
	q.turn = turn
	if open = q.timedTurn(); !open {
		q.turn = nil
	}
	return open
}

func (q *Queue) timedTurn() bool {
	start := time.Now()
	defer func() { q.slow = time.Since(start) > quickTurn }()
	return q.turn()
}
