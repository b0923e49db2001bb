package report

import (
	"slices"
	"strings"
	"syscall"

	"github.com/csbx/csbx/pkg/protocol"
)

const abortStatus = 128 + int(syscall.SIGABRT)

// isFindingWith tells whether the event is a finding that accounts for this exit status.
func isFindingWith(event protocol.Event, status int) bool {
	fault := faultOf(event)
	if event.Kind != protocol.EventSanitizer || status == 0 || fault.ExitStatus != status {
		return false
	}
	// This one lets the program go on by default, and so leaves it a status of its own.
	return fault.Sanitizer != protocol.UndefinedBehaviorSanitizer || status == 1 || status == abortStatus
}

// withFindingsMerged returns the history with one event for each finding. The guest sends
// a finding again if its process goes on and then fails, and a sanitizer may end with an
// abort, which looks like a crash.
func (h *history) withFindingsMerged() *history {
	merged := *h
	merged.events = h.eventsWhere(func(e protocol.Event) bool {
		return !slices.ContainsFunc(h.events, func(other protocol.Event) bool { return standsFor(other, e) })
	})
	return &merged
}

// standsFor tells whether the last finding of a process says all that another event does.
func standsFor(last, other protocol.Event) bool {
	a, b := faultOf(last), faultOf(other)
	switch {
	case last.Kind != protocol.EventSanitizer || a.ExitStatus == 0 || last.PID != other.PID || last.Run != other.Run:
		return false
	case other.Kind == protocol.EventCrash:
		return other.Detail == protocol.CrashAbort && b.Call != "abort" && a.Sanitizer != protocol.Valgrind
	}
	return other.Kind == last.Kind && b.ExitStatus == 0 && other.Detail == last.Detail && slices.Equal(a.Frames, b.Frames)
}

// describeFinding completes a sentence about the process.
func describeFinding(event protocol.Event) string {
	fault := faultOf(event)
	text := "was caught by " + fault.Sanitizer + ": " + event.Detail
	if fault.Sanitizer == protocol.UndefinedBehaviorSanitizer && fault.Message != "" {
		text += " (" + fault.Message + ")"
	}
	// The innermost frames are the tool's own, which say nothing unless they have the call.
	if fault.Call == "" {
		fault.Frames = ownFrames(fault)
	}
	return text + describeStack(fault)
}

// isForSymbolizer tells whether a denied call was a sanitizer's, to start its symbolizer.
func isForSymbolizer(event protocol.Event) bool {
	return slices.ContainsFunc(faultOf(event).Frames, func(f protocol.Frame) bool {
		return f.Library != "" && strings.Contains(f.Function, "SymbolizerProcess")
	})
}
