package report

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestTheWordsOfAVerdict(t *testing.T) {
	at := func(function string, line int) protocol.Frame {
		return protocol.Frame{Function: function, File: "a.c", Line: line}
	}
	libc := protocol.Frame{Library: "libc.so.6"}
	crash := func(detail, signal, call string, frames ...protocol.Frame) protocol.Event {
		return protocol.Event{Kind: protocol.EventCrash, Detail: detail, Fault: &protocol.Fault{Signal: signal, Call: call, Frames: frames}}
	}
	denied := func(detail, call, argument string) protocol.Event {
		return protocol.Event{Kind: protocol.EventSyscall, Detail: detail, Fault: &protocol.Fault{Call: call, Argument: argument, Frames: []protocol.Frame{libc, at("main", 9)}}}
	}
	for _, tc := range []struct {
		event  protocol.Event
		status int
		ending string
	}{
		{crash(protocol.CrashNullPointer, "SIGSEGV", "strlen", libc, at("f", 2), at("main", 9)), 139, "(a null pointer) in f at a.c:2 inside strlen, called from main at a.c:9"},
		{crash(protocol.CrashStackOverflow, "SIGSEGV", "", at("f", 2), at("f", 2), at("f", 2)), 139, "(a stack overflow) in f at a.c:2, called from itself"},
		{crash(protocol.CrashDivisionByZero, "SIGFPE", "", at("f", 2), at("g", 3), at("h", 4), at("main", 9)), 136, "zero) in f at a.c:2, called from g at a.c:3, called from h at a.c:4"},
		{crash(protocol.CrashAssert, "SIGABRT", "__assert_fail", libc, at("main", 9)), 134, "crashed: SIGABRT (a failed assert) in main at a.c:9"},
		{crash(protocol.CrashHeap, "SIGABRT", "free", libc, at("main", 9)), 134, "(a bad free or a corrupt heap) in main at a.c:9 inside free"},
		{crash(protocol.CrashAbort, "SIGABRT", "abort", libc, protocol.Frame{Function: "main"}), 134, "(an abort) in main; compile with -g to get file and line"},
		{crash("", "SIGSEGV", "", protocol.Frame{}, protocol.Frame{}), 139, "SIGSEGV in a function with no name; compile with -g to get file and line"},
		{crash("", "SIGSEGV", ""), 139, `"a.out" crashed: SIGSEGV`},
		{denied("clone", "fork", ""), 159, "clone; c-run allows no child processes, so use c-build; no profile allows new namespaces; it called fork in main at a.c:9"},
		{denied("socket", "socket", "AF_INET"), 159, "; it called socket(AF_INET) in main at a.c:9"},
		{protocol.Event{Kind: protocol.EventCPUTime}, 152, "reached the CPU-time limit; look for an endless loop, or raise limits.cpu_time"},
		{protocol.Event{Kind: protocol.EventWallClock, Detail: "3s"}, 137, "was killed at the wall-clock limit; look for a hang, or raise limits.wall_clock"},
		{protocol.Event{Kind: protocol.EventOOM, Detail: "--memory 8MiB"}, 137, "was killed at the memory limit; use less memory, or allow more than --memory 8MiB"},
		{protocol.Event{Kind: protocol.EventOOM, ContainerLimit: 128 << 20}, 137, "was killed at the container's memory limit of 128MiB; all of the container's processes share that, so run less at once, or raise the container's limit"},
	} {
		tc.event.Command, tc.event.Run = "a.out", 1
		r := NewRun(protocol.RunResult{Number: 1, Exit: protocol.Exit{Status: tc.status}, Events: []protocol.Event{tc.event}}, "c-run")
		isCrash := tc.event.Kind == protocol.EventCrash
		if !strings.HasSuffix(r.Verdict, tc.ending) || r.Line != "csbx: "+r.Verdict || r.Cause != tc.event.Kind || r.Signal == "" || (r.Outcome == Exited) != isCrash {
			t.Errorf("got %+v, want one that ends in %q", r, tc.ending)
		}
	}
}
