package events

import (
	"fmt"
	"slices"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/crash"
	"github.com/csbx/csbx/guest/internal/sanitizer"
	"github.com/csbx/csbx/guest/internal/tap"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxKilledCalls bounds those that a container's watch remembers.
const maxKilledCalls = 64

// tapped is what a container under a profile shares with its runs.
type tapped struct {
	calls      *tap.Tap
	sanitizers *sanitizer.Watch
	// killed has the last calls that a filter may have killed. The watcher's lock guards it.
	killed []tap.Call
}

// openTap starts to follow the calls and the sanitizers of a container that has yet to start.
func (c *Watch) openTap() (err error) {
	t := &tapped{}
	c.tapped = t
	// Without this, a sanitizer's defaults would override what the user asks for.
	if t.sanitizers, err = sanitizer.Start(c.target.InitPID, func() { t.calls.Drain() }, c.handleFinding); err != nil {
		return fmt.Errorf("a profile needs CONFIG_FANOTIFY_ACCESS_PERMISSIONS in the guest's kernel: %w", err)
	}
	if t.calls, err = tap.Open(c.target.InitPID, c.handleCall); err != nil {
		logrus.WithError(err).Warn("without CONFIG_BPF_EVENTS, the findings of sanitizers go unreported")
	}
	return nil
}

func (c *Watch) handleCall(call tap.Call) {
	t := c.tapped
	if slices.Contains([]int{unix.SYS_WRITE, unix.SYS_EXIT_GROUP, unix.SYS_TGKILL}, call.Number) {
		t.sanitizers.Handle(call)
		return
	}
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	t.killed = append(t.killed[max(0, len(t.killed)+1-maxKilledCalls):], call)
}

// withArgument completes the event of a denied call that has left no core.
func (t *tapped) withArgument(event protocol.Event) protocol.Event {
	for _, call := range slices.Backward(t.killed) {
		if call.PID != event.PID || callName(unix.AUDIT_ARCH_X86_64, int32(call.Number)) != event.Detail {
			continue
		}
		if argument := crash.Argument(event.Detail, call.First, call.Second); argument != "" {
			event.Fault = &protocol.Fault{Argument: argument}
		}
		break
	}
	return event
}

// flushTaps returns once the calls so far have been handled. The caller does not hold the lock.
func (w *Watcher) flushTaps() {
	var all []*tapped
	w.mu.Lock()
	for c := range w.watches {
		if c.tapped != nil && c.target.Parent == nil {
			all = append(all, c.tapped)
		}
	}
	w.mu.Unlock()
	for _, t := range all {
		t.sanitizers.Flush()
	}
}

func (c *Watch) closeTap() {
	if c.tapped != nil && c.target.Parent == nil {
		c.tapped.calls.Close()
		c.tapped.sanitizers.Close()
	}
}
