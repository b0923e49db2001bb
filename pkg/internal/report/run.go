package report

import "github.com/csbx/csbx/pkg/protocol"

// The bounds on the runs in a journal. It keeps the first to end. Routine ones with no
// event have as much again, so that health checks cannot crowd the others out.
const (
	maxRuns      = 1000
	maxRunsBytes = 2 << 20
	maxProgram   = 256
	// maxReceipt leaves room for the escapes with which a report crosses.
	maxReceipt = protocol.MaxMessageSize * 3 / 8
)

// Run is the result of one run.
type Run struct {
	Number  int    `json:"run,omitempty"`
	Command string `json:"command,omitempty"`
	Result
	// Line is for the run's stderr, without a line end. It is empty if there is no
	// verdict, or an inner run has printed it.
	Line string `json:"-"`
}

// NewRun words a result that comes from the guest.
func NewRun(result protocol.RunResult, profile string) Run {
	return wordRun(printableRun(result), profile)
}

// LostRun is the result of a run whose sandbox was lost.
func LostRun(reason string) Run {
	h := history{failure: protocol.Printable(reason, maxFailure)}
	result, _ := h.result(0)
	return Run{Result: result}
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
	h := history{header: header{Profile: profile}, events: result.Events, exit: &result.Exit, truncated: result.Truncated}
	run := Run{Number: result.Number, Command: result.Command}
	run.Result, run.Line = h.result(result.Number)
	return run
}

// runBudget counts the results of one sort that have come to a journal.
type runBudget struct{ count, size int }

// take tells whether one more is within the bounds. After the first that is not, none is.
func (b *runBudget) take(size int) bool {
	b.count, b.size = b.count+1, b.size+size
	return b.count <= maxRuns && b.size <= maxRunsBytes
}

// Run records a result, if there is room, and returns the answer for the guest.
func (r *Recorder) Run(result protocol.RunResult) protocol.RunReceipt {
	result = printableRun(result)
	r.mu.Lock()
	defer r.mu.Unlock()
	e, budget := entry{Run: &result}, &r.runs
	if result.Routine && len(result.Events) == 0 {
		budget = &r.routineRuns
	}
	switch size := len(encode(e)); {
	case r.history.hasEnded():
	case budget.take(size) && r.makeRoom(size+endRoom):
		r.write(e)
	case !r.history.runsTruncated:
		r.append(entry{RunsTruncated: true})
	}

	run := wordRun(result, r.history.Profile)
	text := indented(&run)
	for len(text) > maxReceipt && len(run.Events) > 0 {
		run.Events, run.Truncated = run.Events[1:], true
		text = indented(&run)
	}
	return protocol.RunReceipt{Number: result.Number, Line: run.Line, Report: string(text)}
}
