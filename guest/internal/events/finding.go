package events

import (
	"fmt"
	"os"

	"github.com/csbx/csbx/guest/internal/crash"
	"github.com/csbx/csbx/guest/internal/sanitizer"
	"github.com/csbx/csbx/guest/internal/unwind"
	"github.com/csbx/csbx/pkg/protocol"
)

// handleFinding starts the explanation of a finding of the container, unless it is a repeat.
func (c *Watch) handleFinding(f sanitizer.Finding) {
	w := c.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	// The containers of a pod may share their pid namespace, and then each sees all findings.
	inner := w.watchOf(f.PID)
	if inner == nil || !c.contains(inner) {
		return
	}
	key := fmt.Sprint(f.Command, f.Tool, f.Kind, f.ExitStatus, f.Stack)
	if inner.findings[key] || len(inner.findings) >= maxEventsPerKind {
		return
	}
	inner.findings[key] = true
	e, earlier := &explanation{watch: inner, done: make(chan struct{})}, inner.explanations()
	w.explanations[e] = true
	go func() {
		// So that a burst takes one helper at a time.
		await(earlier)
		fault := crash.FaultOf(inner.locate(f))
		fault.Sanitizer, fault.Message, fault.Address, fault.ExitStatus = f.Tool, f.Message, f.Address, f.ExitStatus
		w.conclude(e, protocol.Event{Kind: protocol.EventSanitizer, Detail: f.Kind, PID: f.PID, Command: f.Command, Fault: fault.Bounded()})
	}()
}

func (c *Watch) locate(f sanitizer.Finding) unwind.Trace {
	return crash.Locate(f.Stack, func(module string) *os.File { return c.tapped.sanitizers.Open(f, module) })
}
