package report

import (
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func startRecorder(t *testing.T) (dir string, recorder *Recorder) {
	dir = t.TempDir()
	return dir, NewRecorder(create(t, dir, "c"))
}

func TestARunsEventAccountsOnlyForAStatusThatWasPassedOn(t *testing.T) {
	for name, tc := range map[string]struct {
		event   protocol.Event
		endedBy int
		cause   protocol.EventKind
		hasLine bool
	}{
		"the command's own":   {protocol.Event{}, 0, protocol.EventOOM, true},
		"passed on":           {protocol.Event{Run: 1}, 1, protocol.EventOOM, false},
		"an earlier run's":    {protocol.Event{Run: 1}, 2, "", false},
		"told to an exec":     {protocol.Event{Run: 1, Exec: true}, 0, "", true},
		"killed from outside": {protocol.Event{Run: 1}, 0, "", false},
	} {
		dir, recorder := startRecorder(t)
		tc.event.Kind = protocol.EventOOM
		recorder.Event(tc.event)
		recorder.Exit(protocol.Exit{Status: 137, EndedBy: tc.endedBy})
		if r, line := read(t, dir, "c"), recorder.Verdict(); r.Cause != tc.cause || r.Verdict == "" || (line != "") != tc.hasLine {
			t.Errorf("%s: got the line %q, and %+v", name, line, r)
		}
	}
}

func TestRunsAreListedInOrderUpToTheBound(t *testing.T) {
	dir, recorder := startRecorder(t)
	var last protocol.RunReceipt
	for number := maxRuns + 1; number > 0; number-- {
		last = recorder.Run(protocol.RunResult{Number: number, Exit: protocol.Exit{Status: 3}})
	}
	recorder.Exit(protocol.Exit{Status: 5})
	r := read(t, dir, "c")
	if len(r.Runs) != maxRuns || !r.RunsTruncated || r.Runs[0].Number != 2 || r.ExitStatus != 5 {
		t.Errorf("got %d runs from %+v", len(r.Runs), r.Runs[0])
	}
	if !strings.Contains(last.Report, `"exitStatus": 3`) {
		t.Errorf("a run beyond the bound gets %q", last.Report)
	}
}

func TestHealthChecksLeaveRoomForOtherRuns(t *testing.T) {
	dir, recorder := startRecorder(t)
	for number := range maxRuns + 1 {
		recorder.Run(protocol.RunResult{Number: number + 1, Routine: true})
	}
	recorder.Run(protocol.RunResult{Number: 2001})
	recorder.Run(protocol.RunResult{Number: 2002, Routine: true, Events: []protocol.Event{oom}})
	if r := read(t, dir, "c"); len(r.Runs) != maxRuns+2 || r.Runs[maxRuns].Number != 2001 || !r.RunsTruncated {
		t.Errorf("got %d runs", len(r.Runs))
	}
}

func TestAHostileResultIsBounded(t *testing.T) {
	dir, recorder := startRecorder(t)
	text := strings.Repeat("\x1b<", 4096)
	events := slices.Repeat([]protocol.Event{{Kind: "invented"}, {Kind: protocol.EventSyscall, Detail: text, Command: text, Run: 1}}, 100)
	for range 200 {
		receipt := recorder.Run(protocol.RunResult{Number: 1, Command: text, Events: events})
		if err := protocol.Write(io.Discard, protocol.Command{Receipt: &receipt}); err != nil || strings.ContainsAny(receipt.Line, "\x1b\n") {
			t.Fatalf("%v, with the line %q", err, receipt.Line)
		}
	}
	recorder.Exit(protocol.Exit{Status: 5})
	r := read(t, dir, "c")
	if !r.RunsTruncated || r.Outcome != Exited || len(r.Runs[0].Events) != protocol.MaxRunEvents/2 || strings.Contains(r.Runs[0].Command, "\x1b") {
		t.Errorf("%d runs of %d events, and the outcome %s", len(r.Runs), len(r.Runs[0].Events), r.Outcome)
	}
}

func TestARunningContainerHasFiguresAndNoStatus(t *testing.T) {
	dir, _ := startRecorder(t)
	r := read(t, dir, "c")
	AddUsage(r, protocol.Exit{PeakMemory: 7})
	text, err := json.Marshal(r)
	if err != nil || strings.Contains(string(text), "exitStatus") || !strings.Contains(string(text), `"peakMemoryBytes":7`) {
		t.Errorf("got %s, %v", text, err)
	}
}
