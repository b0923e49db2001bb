package report

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// The bounds on the runs in a journal. It keeps the first to end.
const (
	maxRuns      = 1000
	maxRunsBytes = 2 << 20
	maxProgram   = 256
	// maxReceipt leaves room for the escapes with which a report crosses.
	maxReceipt = protocol.MaxMessageSize * 3 / 8
)

// Run is the result of one run. Its fields mean what those of a [Report] do.
type Run struct {
	Number  int                `json:"run,omitempty"`
	Command string             `json:"command,omitempty"`
	Outcome Outcome            `json:"outcome"`
	Cause   protocol.EventKind `json:"cause,omitempty"`
	Verdict string             `json:"verdict,omitempty"`
	*Usage
	Events    []Event `json:"events"`
	Truncated bool    `json:"truncated,omitempty"`

	// told says that an inner run has printed the verdict.
	told bool
}

// NewRun words a result that comes from the guest.
func NewRun(result protocol.RunResult, profile string) Run {
	return wordRun(printableRun(result), profile)
}

// LostRun is the result of a run whose sandbox was lost.
func LostRun(reason string) Run {
	r := newReport()
	r.add(entry{Failure: protocol.Printable(reason, maxFailure)})
	r.conclude()
	return Run{Outcome: r.Outcome, Verdict: r.Verdict, Events: r.Events}
}

func printableRun(result protocol.RunResult) protocol.RunResult {
	sent := result.Events
	result.Command, result.Events = protocol.Printable(result.Command, maxProgram), nil
	for _, event := range sent[:min(len(sent), protocol.MaxRunEvents)] {
		if _, known := guards[event.Kind]; known {
			result.Events = append(result.Events, printable(event))
		}
	}
	return result
}

func wordRun(result protocol.RunResult, profile string) Run {
	r := newReport()
	r.Profile = profile
	for _, event := range result.Events {
		r.add(entry{Event: &event})
	}
	r.add(entry{Exit: &result.Exit})
	told := r.settle(result.Number)
	return Run{
		Number: result.Number, Command: result.Command, Outcome: r.Outcome, Cause: r.Cause, Verdict: r.Verdict,
		Usage: r.Usage, Events: r.Events, Truncated: result.Truncated, told: told,
	}
}

// Line returns the line for the run's stderr, without a line end, or "".
func (r Run) Line() string {
	if r.Verdict == "" || r.told {
		return ""
	}
	return "csbx: " + r.Verdict
}

// JSON returns the content of the file that --report names.
func (r Run) JSON() []byte {
	text, _ := json.MarshalIndent(r, "", "  ") // Nothing in a run can fail to encode.
	return append(text, '\n')
}

// Run records a result, if there is room, and returns the answer for the guest.
func (r *Recorder) Run(result protocol.RunResult) protocol.RunReceipt {
	result = printableRun(result)
	r.mu.Lock()
	defer r.mu.Unlock()
	e := entry{Run: &result}
	switch size := len(encode(e)); {
	case r.report.Outcome != Running, r.report.RunsTruncated:
	case r.runs < maxRuns && r.runsBytes+size <= maxRunsBytes && r.makeRoom(size+endRoom):
		r.runs, r.runsBytes = r.runs+1, r.runsBytes+size
		r.write(e)
	default:
		r.append(entry{RunsTruncated: true})
	}

	run := wordRun(result, r.report.Profile)
	text := run.JSON()
	for len(text) > maxReceipt && len(run.Events) > 0 {
		run.Events, run.Truncated = run.Events[1:], true
		text = run.JSON()
	}
	return protocol.RunReceipt{Number: result.Number, Line: run.Line(), Report: string(text)}
}

// settle sets the cause and the verdict of the run with that number, or with 0
// of the container. It tells whether an inner run has printed all there is to say.
//
// The events of an inner run account for the status only if that was passed
// on. Or a judge that is killed would seem to have met its last test's limit.
func (r *Report) settle(number int) (told bool) {
	judge := func(usage *Usage, counts func(Event) bool) Report {
		part := Report{Profile: r.Profile, Outcome: r.Outcome, Usage: usage, failure: r.failure}
		part.Events = slices.DeleteFunc(slices.Clone(r.Events), func(e Event) bool { return !counts(e) })
		part.conclude()
		return part
	}
	chosen, told := judge(r.Usage, func(e Event) bool { return e.Run == r.endedBy && e.Run != 0 }), true
	if chosen.Cause == "" {
		chosen, told = judge(r.Usage, func(e Event) bool { return e.Run == number }), false
	}
	if chosen.Cause == "" {
		// An exec's line went to another stderr than the container's.
		chosen = judge(nil, func(e Event) bool { return e.Run == number || number == 0 && e.Exec })
	}
	if chosen.Verdict == "" {
		chosen, told = judge(nil, func(Event) bool { return true }), true
	}
	r.Outcome, r.Cause, r.Verdict = chosen.Outcome, chosen.Cause, chosen.Verdict
	if r.Cause != "" && r.Signal == "" {
		// An init or a shell has turned it into a status.
		usage := *r.Usage
		usage.Signal = unix.SignalName(syscall.Signal(r.ExitStatus - 128))
		r.Usage = &usage
	}
	return told
}

// remedyOf knows the limits that a flag has set, whose events have it as their detail.
func remedyOf(event protocol.Event, profile string) string {
	advice, isLimit := map[protocol.EventKind]string{
		protocol.EventCPUTime:   "look for an endless loop",
		protocol.EventWallClock: "look for a hang",
		protocol.EventOOM:       "use less memory",
		protocol.EventOutput:    "look for a loop that prints",
	}[event.Kind]
	if isLimit && !isAtCeiling(event) && strings.HasPrefix(event.Detail, "--") {
		return advice + ", or allow more than " + event.Detail
	}
	return remedy(event, profile)
}
