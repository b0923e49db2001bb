// Package report keeps the record of why a container ended.
//
// Each container has a journal of JSON lines, which outlives it. The process
// that stands in for the container holds the journal open and locked, so a
// journal that is unlocked and has no end belongs to a sandbox that was lost.
package report

import (
	"encoding/json"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// formatVersion is the revision of the journal and of the report.
const formatVersion = 1

// Outcome says how far a container got.
type Outcome string

// The outcomes.
const (
	// Running is for a container that has not ended.
	Running Outcome = "running"
	// Exited is for a command that ended by itself, or by a signal that no
	// guard sent. Its children may still have met guards.
	Exited Outcome = "exited"
	// Stopped is for a command that a guard ended.
	Stopped Outcome = "stopped"
	// Lost is for a sandbox that ended without an exit status.
	Lost Outcome = "lost"
)

// Report is what is known of a container.
type Report struct {
	Version int       `json:"version"`
	ID      string    `json:"id"`
	Profile string    `json:"profile,omitempty"`
	Created time.Time `json:"created"`
	Outcome Outcome   `json:"outcome"`
	// Cause is the guard that stopped the command.
	Cause protocol.EventKind `json:"cause,omitempty"`
	// Verdict is the reason and the remedy in one line.
	Verdict string `json:"verdict,omitempty"`
	*Usage
	Events []Event `json:"events"`
	// Truncated says that there were more events than a journal holds.
	Truncated bool `json:"truncated,omitempty"`
	// Runs are the results of the container's runs, in the order of their start.
	Runs []Run `json:"runs,omitempty"`
	// RunsTruncated says that there were more runs than a journal holds.
	RunsTruncated bool `json:"runsTruncated,omitempty"`

	failure string
	endedBy int
}

// AddUsage gives the report of a running container its figures so far.
func AddUsage(r *Report, soFar protocol.Exit) {
	soFar.Status, soFar.Signal = -1, 0
	r.Usage = usageOf(soFar)
}

// MarshalJSON leaves out the exit status of a container that has none yet.
func (r Report) MarshalJSON() ([]byte, error) {
	type plain Report
	if r.Outcome != Running {
		return json.Marshal(plain(r))
	}
	return json.Marshal(struct {
		plain
		Hidden *int `json:"exitStatus,omitempty"`
	}{plain: plain(r)})
}

// Usage is how a container ended and what it used.
type Usage struct {
	// ExitStatus is -1 while the container is running.
	ExitStatus int `json:"exitStatus"`
	// Signal names the one that ended the command, where that is known.
	Signal          string  `json:"signal,omitempty"`
	CPUSeconds      float64 `json:"cpuSeconds"`
	WallSeconds     float64 `json:"wallSeconds"`
	PeakMemoryBytes uint64  `json:"peakMemoryBytes"`
}

// Event is a meeting with a guard, and what to do about it.
type Event struct {
	protocol.Event
	Remedy string `json:"remedy,omitempty"`
}

// entry is a line of a journal. One field is set, and the header comes first.
type entry struct {
	Header        *header             `json:"header,omitempty"`
	Event         *protocol.Event     `json:"event,omitempty"`
	Truncated     bool                `json:"truncated,omitempty"`
	Exit          *protocol.Exit      `json:"exit,omitempty"`
	Failure       string              `json:"failure,omitempty"`
	Run           *protocol.RunResult `json:"run,omitempty"`
	RunsTruncated bool                `json:"runsTruncated,omitempty"`
	// Root is the container's state root. It follows the header.
	Root string `json:"root,omitempty"`
}

type header struct {
	Version int       `json:"version"`
	ID      string    `json:"id"`
	Profile string    `json:"profile,omitempty"`
	Created time.Time `json:"created"`
	// Data is the data folder, which holds the journal and the scratch disk.
	Data string `json:"data,omitempty"`
}

func newReport() *Report {
	return &Report{Version: formatVersion, Outcome: Running, Events: []Event{}}
}

// seconds prints with three decimals at most, which Duration.Seconds does not.
func seconds(d time.Duration) float64 {
	return float64(d.Round(time.Millisecond).Milliseconds()) / 1000
}

func usageOf(exit protocol.Exit) *Usage {
	return &Usage{
		ExitStatus:      exit.Status,
		Signal:          unix.SignalName(syscall.Signal(exit.Signal)),
		CPUSeconds:      seconds(exit.CPUTime),
		WallSeconds:     seconds(exit.WallTime),
		PeakMemoryBytes: exit.PeakMemory,
	}
}

// add folds the next entry of a journal into the report.
func (r *Report) add(e entry) {
	switch {
	case e.Header != nil:
		r.ID, r.Profile, r.Created = e.Header.ID, e.Header.Profile, e.Header.Created
	case e.Event != nil:
		r.Events = append(r.Events, Event{Event: *e.Event, Remedy: remedyOf(*e.Event, r.Profile)})
	case e.Truncated:
		r.Truncated = true
	case e.Exit != nil:
		r.Outcome, r.Usage, r.endedBy = Exited, usageOf(*e.Exit), e.Exit.EndedBy
	case e.Run != nil:
		r.Runs = append(r.Runs, wordRun(*e.Run, r.Profile))
	case e.RunsTruncated:
		r.RunsTruncated = true
	case e.Failure != "":
		r.Outcome, r.failure = Lost, e.Failure
	}
}
