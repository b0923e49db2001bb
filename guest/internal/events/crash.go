package events

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/crash"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/sanitizer"
	"github.com/csbx/csbx/pkg/protocol"
)

// dumpPatience is how long the record of a denied call waits for its core. A
// process that is not dumpable has none.
const dumpPatience = 10 * time.Second

// denial is a denied call that waits for the core of its process, which has
// the caller that the audit record lacks.
type denial struct {
	event protocol.Event
	watch *Watch
	timer *time.Timer
}

// deny reports a denied call, now or with its core.
func (w *Watcher) deny(event protocol.Event) {
	c := w.watchOf(event.PID)
	switch {
	case c == nil:
	case w.denials[event.PID] != nil:
		// Another of its threads was first.
	case !c.target.Crashes:
		c.emit(event)
	default:
		d := &denial{event: event, watch: c}
		w.denials[event.PID] = d
		d.timer = time.AfterFunc(dumpPatience, func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.take(d) {
				c.emit(c.tapped.withArgument(event))
			}
		})
	}
}

// take ends a denial's wait, and tells whether it was still waiting.
func (w *Watcher) take(d *denial) bool {
	if d == nil || w.denials[d.event.PID] != d {
		return false
	}
	d.timer.Stop()
	delete(w.denials, d.event.PID)
	return true
}

// explanation is a dump or a finding whose event has yet to be emitted.
type explanation struct {
	event protocol.Event
	watch *Watch
	done  chan struct{}
}

func (w *Watcher) handleDump(dump *crash.Dump) {
	if dump.Signal == unix.SIGSYS {
		w.flushAudit()
	}
	// A fuzzer keeps its own record of its target's crashes, which may be thousands, and
	// takes one that is held up for a hang.
	if dump.IsCrash() && sanitizer.IsFuzzed(dump.PID) {
		dump.Release()
		return
	}
	w.flushTaps()
	e, earlier := w.claim(dump)
	if e == nil {
		dump.Release()
		return
	}
	remains := dump.Capture()
	told, underValgrind := e.watch.tapped.sanitizers.CrashOf(dump.PID)
	dump.Release()
	event := e.event
	if underValgrind {
		event.Command = told.Command
		event = remains.ExplainWith(event, e.watch.locate(told), told.Address)
	} else {
		event = remains.Explain(event)
	}
	// A verdict goes by the order of events.
	await(earlier)
	w.conclude(e, event)
}

func (w *Watcher) conclude(e *explanation, event protocol.Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[e.watch] {
		e.watch.emit(event)
	}
	delete(w.explanations, e)
	close(e.done)
}

// claim starts the explanation of a dump, unless it is to have no event. It
// also returns those that the same watch is waiting for.
func (w *Watcher) claim(dump *crash.Dump) (e *explanation, earlier []*explanation) {
	w.mu.Lock()
	defer w.mu.Unlock()
	e = &explanation{done: make(chan struct{})}
	if d := w.denials[dump.PID]; w.take(d) {
		e.event, e.watch = d.event, d.watch
	} else if dump.IsCrash() {
		e.event, e.watch = protocol.Event{Kind: protocol.EventCrash, PID: dump.PID, Command: proc.Command(dump.PID)}, w.watchOf(dump.PID)
	}
	if c := e.watch; c == nil || !c.target.Crashes || c.counts[e.event.Kind] >= maxEventsPerKind {
		return nil, nil
	}
	earlier = e.watch.explanations()
	w.explanations[e] = true
	return e, earlier
}

// explanations returns those for the watch and its runs.
func (c *Watch) explanations() (all []*explanation) {
	for e := range c.watcher.explanations {
		if c.contains(e.watch) {
			all = append(all, e)
		}
	}
	return all
}

// finishCrashes emits all that is on its way to the watch. The caller does not
// hold the lock.
func (c *Watch) finishCrashes() {
	w := c.watcher
	w.mu.Lock()
	for _, d := range w.denials {
		if c.contains(d.watch) && w.take(d) {
			d.watch.emit(d.watch.tapped.withArgument(d.event))
		}
	}
	pending := c.explanations()
	w.mu.Unlock()
	await(pending)
}

// await has a deadline beyond the helper's, for a file that does not open.
func await(explanations []*explanation) {
	deadline := time.Now().Add(crash.Patience + dumpPatience)
	for _, e := range explanations {
		select {
		case <-e.done:
		case <-time.After(time.Until(deadline)):
		}
	}
}
