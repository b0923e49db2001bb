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

// gate counts the streams that the host has to the guest, besides the first
// stand-in's, and holds new ones back during a checkpoint. Its zero value is open.
type gate struct {
	mu     sync.Mutex // Guards the rest.
	inside map[protocol.StreamKind]int
	// opened is nil but while the gate is closed. Then emptied hears of each exit.
	opened  chan struct{}
	emptied chan struct{}
}

// lockOpen takes the lock at a moment when the gate is open.
func (g *gate) lockOpen() {
	for g.mu.Lock(); g.opened != nil; g.mu.Lock() {
		opened := g.opened
		g.mu.Unlock()
		<-opened
	}
}

func (g *gate) enter(kind protocol.StreamKind) (leave func()) {
	g.lockOpen()
	defer g.mu.Unlock()
	if g.inside == nil {
		g.inside = map[protocol.StreamKind]int{}
	}
	g.inside[kind]++
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.inside[kind]--; g.inside[kind] == 0 {
			delete(g.inside, kind)
		}
		select {
		case g.emptied <- struct{}{}:
		default:
		}
	}
}

// close returns when there are no streams, or says which one is in the way.
func (g *gate) close() (open func(), err error) {
	// An earlier checkpoint, whose caller has died, may still be winding up.
	g.lockOpen()
	opened, emptied := make(chan struct{}), make(chan struct{}, 1)
	g.opened, g.emptied = opened, emptied
	g.mu.Unlock()
	open = func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.opened, g.emptied = nil, nil
		close(opened)
	}
	for began := time.Now(); ; {
		patience, obstacle := g.obstacle()
		if obstacle == nil {
			return open, nil
		}
		select {
		case <-emptied:
		case <-time.After(time.Until(began.Add(patience))):
			open()
			return nil, obstacle
		}
	}
}

func (g *gate) obstacle() (patience time.Duration, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for kind := range g.inside {
		if err := lasting[kind]; err != nil {
			return lastingPatience, err
		}
	}
	if len(g.inside) > 0 {
		return passingPatience, errors.New("another verb, such as cp, is still at work on it; wait for that to end")
	}
	return 0, nil
}
