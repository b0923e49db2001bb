package report

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestFindings(t *testing.T) {
	const asan, ubsan = "AddressSanitizer", protocol.UndefinedBehaviorSanitizer
	frames := []protocol.Frame{{Library: "libasan.so.8"}, {Function: "f", File: "a.c", Line: 2}, {Function: "main", File: "a.c", Line: 9}}
	finding := func(tool string, status int) protocol.Event {
		return protocol.Event{Kind: protocol.EventSanitizer, Detail: "bug", Fault: &protocol.Fault{Sanitizer: tool, ExitStatus: status, Frames: frames}}
	}
	abort := func(call string) protocol.Event {
		return protocol.Event{Kind: protocol.EventCrash, Detail: protocol.CrashAbort, Fault: &protocol.Fault{Signal: "SIGABRT", Call: call}}
	}
	undefined := protocol.Event{Kind: protocol.EventSanitizer, Detail: "undefined-behavior", Fault: &protocol.Fault{
		Sanitizer: ubsan, Message: "division\x1b by zero", Frames: []protocol.Frame{{File: "a.c", Line: 3}},
	}}
	type events = []protocol.Event
	for name, tc := range map[string]struct {
		events       events
		status, kept int
		cause        protocol.EventKind
		verdict      string
	}{
		"fatal":                {events{finding(asan, 1)}, 1, 1, protocol.EventSanitizer, `"a.out" was caught by AddressSanitizer: bug in f at a.c:2, called from main at a.c:9`},
		"not passed on":        {events{finding(asan, 1)}, 2, 1, "", "caught by"},
		"the program goes on":  {events{undefined}, 0, 1, "", `undefined-behavior (division\x1b by zero) at a.c:3`},
		"its own status":       {events{finding(ubsan, 3)}, 3, 1, "", "caught by"},
		"it fails later":       {events{finding("ThreadSanitizer", 0), finding("ThreadSanitizer", 66)}, 66, 1, protocol.EventSanitizer, "caught by"},
		"the tool's abort":     {events{finding(asan, 134), abort("__asan_report_store1")}, 134, 1, protocol.EventSanitizer, "caught by"},
		"the program's abort":  {events{finding(ubsan, 134), abort("abort")}, 134, 2, protocol.EventCrash, "crashed"},
		"a fatal one is chief": {events{undefined, finding(asan, 1)}, 0, 2, "", "AddressSanitizer"},
	} {
		for i := range tc.events {
			tc.events[i].Command, tc.events[i].PID, tc.events[i].Run = "a.out", 7, 1
		}
		r := NewRun(protocol.RunResult{Number: 1, Exit: protocol.Exit{Status: tc.status}, Events: tc.events}, "c-build")
		if r.Cause != tc.cause || r.Outcome != Exited || r.ExitStatus != tc.status || len(r.Events) != tc.kept || !strings.Contains(r.Line, tc.verdict) {
			t.Errorf("%s: got %+v", name, r)
		}
	}
}

func TestAdviceFitsTheTool(t *testing.T) {
	for want, event := range map[string]protocol.Event{
		"use the profile c-debug for debuggers and tracers": {Detail: "ptrace"},
		"a leak check, which needs the profile c-debug":     {Detail: "clone", Fault: &protocol.Fault{Argument: protocol.LeakCheckFlag}},
		"kernel.aslr = false":                               {Detail: "personality"},
	} {
		event.Kind = protocol.EventSyscall
		if got := remedy(event, "c-build"); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", event.Detail, got, want)
		}
	}
}
