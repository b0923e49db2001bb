package report

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

// The bounds on a journal. Each kind has its own, so that a flood of denied
// names cannot crowd out the event that ends the container.
const (
	maxEventsPerKind = 64
	maxDetail        = 256
	maxCommand       = 64
	maxFailure       = 1024
	maxHeader        = 16 << 10
)

// Recorder appends to a journal. It is safe for concurrent use, touches no
// path, and trusts nothing that it is given.
type Recorder struct {
	mu     sync.Mutex
	file   *os.File
	report *Report
	seen   map[protocol.Event]bool
	counts map[protocol.EventKind]int
}

// NewRecorder returns a recorder on a file from [Create].
func NewRecorder(f *os.File) *Recorder {
	r := &Recorder{file: f, report: newReport(), seen: map[protocol.Event]bool{}, counts: map[protocol.EventKind]int{}}
	// The header names the profile, on which the remedies depend.
	var first entry
	if err := json.NewDecoder(io.NewSectionReader(f, 0, maxHeader)).Decode(&first); err != nil {
		logrus.WithError(err).Warn("cannot read the header of the container's report")
	}
	r.report.add(first)
	return r
}

// Event records a meeting with a guard, unless it is a repeat.
func (r *Recorder) Event(event protocol.Event) {
	if _, known := guards[event.Kind]; !known {
		return
	}
	event.Detail = protocol.Printable(event.Detail, maxDetail)
	event.Command = protocol.Printable(event.Command, maxCommand)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.seen[event]:
	case r.counts[event.Kind] < maxEventsPerKind:
		r.seen[event] = true
		r.counts[event.Kind]++
		r.append(entry{Event: &event})
	case !r.report.Truncated:
		r.append(entry{Truncated: true})
	}
}

// Exit records how the container ended, and ends the journal.
func (r *Recorder) Exit(exit protocol.Exit) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.append(entry{Exit: &exit})
}

// Fail records that the sandbox was lost, and ends the journal.
func (r *Recorder) Fail(reason string) {
	if reason == "" {
		reason = unexplained
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.append(entry{Failure: protocol.Printable(reason, maxFailure)})
}

// Verdict returns the line for the container's stderr, without a line end, or
// "" when no guard was met.
func (r *Recorder) Verdict() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	report := *r.report
	if report.conclude(); report.Verdict == "" {
		return ""
	}
	return "csbx: " + report.Verdict
}

func (r *Recorder) append(e entry) {
	if r.report.Outcome != Running {
		return
	}
	r.report.add(e)
	// A full disk costs the report, but not the verdict or the container.
	if err := writeEntry(r.file, e); err != nil {
		logrus.WithError(err).Warn("cannot add to the container's report")
	}
}

// writeEntry appends a line in a single write.
func writeEntry(w io.Writer, e entry) error {
	var line bytes.Buffer
	if err := json.NewEncoder(&line).Encode(e); err != nil {
		return err
	}
	_, err := line.WriteTo(w)
	return err
}
