package monitor

import (
	"errors"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// A stream that has ended for its user takes a moment to end here too.
	lastingPatience = 3 * time.Second
	// passingPatience is for streams that end by themselves.
	passingPatience = time.Minute
)

// lasting has the kinds of stream that a checkpoint cannot wait for.
var lasting = map[protocol.StreamKind]error{
	protocol.StreamProcess: errors.New("an exec or a sidecar is running in its VM; wait for that to end"),
	protocol.StreamSocket:  errors.New("it has a forwarded socket of the host; create it without that mount"),
	protocol.StreamKeep:    errors.New("`do --keep` is waiting for its files"),
}

// streamTracker counts the streams that the host has to the guest, besides the first
// stand-in's, and holds new ones back during a checkpoint.
type streamTracker struct {
	mu     sync.Mutex // Guards the rest.
	active map[protocol.StreamKind]int
	// resumed is nil but during a checkpoint. Then ended hears of each stream's end.
	resumed chan struct{}
	ended   chan struct{}
}

// lockIdle takes the lock at a moment when no checkpoint is being made.
func (t *streamTracker) lockIdle() {
	for t.mu.Lock(); t.resumed != nil; t.mu.Lock() {
		resumed := t.resumed
		t.mu.Unlock()
		<-resumed
	}
}

func (t *streamTracker) add(kind protocol.StreamKind) (remove func()) {
	t.lockIdle()
	defer t.mu.Unlock()
	if t.active == nil {
		t.active = map[protocol.StreamKind]int{}
	}
	t.active[kind]++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.active[kind]--; t.active[kind] == 0 {
			delete(t.active, kind)
		}
		select {
		case t.ended <- struct{}{}:
		default:
		}
	}
}

// quiesce returns when there are no streams, or says which one is in the way.
func (t *streamTracker) quiesce() (resume func(), err error) {
	// An earlier checkpoint, whose caller has died, may still be winding up.
	t.lockIdle()
	resumed, ended := make(chan struct{}), make(chan struct{}, 1)
	t.resumed, t.ended = resumed, ended
	t.mu.Unlock()
	resume = func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.resumed, t.ended = nil, nil
		close(resumed)
	}
	for began := time.Now(); ; {
		patience, obstacle := t.obstacle()
		if obstacle == nil {
			return resume, nil
		}
		select {
		case <-ended:
		case <-time.After(time.Until(began.Add(patience))):
			resume()
			return nil, obstacle
		}
	}
}

func (t *streamTracker) obstacle() (patience time.Duration, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for kind := range t.active {
		if err := lasting[kind]; err != nil {
			return lastingPatience, err
		}
	}
	if len(t.active) > 0 {
		return passingPatience, errors.New("another subcommand, such as cp, is still at work on it; wait for that to end")
	}
	return 0, nil
}
