// Package report keeps the record of why a container ended.
//
// Each container has a journal of JSON lines, which outlives it. The process
// that stands in for the container holds the journal open and locked, so a
// journal that is unlocked and has no end belongs to a sandbox that was lost.
package report

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"time"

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
	Result
	// Runs are the results of the container's runs, in the order of their start.
	Runs []Run `json:"runs,omitempty"`
	// RunsTruncated says that there were more runs than a journal holds.
	RunsTruncated bool `json:"runsTruncated,omitempty"`
}

// Result is how far a container or a run got, and why.
type Result struct {
	Outcome Outcome `json:"outcome"`
	// Cause is the guard that stopped the command.
	Cause protocol.EventKind `json:"cause,omitempty"`
	// Verdict is the reason and the remedy in one line.
	Verdict string `json:"verdict,omitempty"`
	// Ending is nil unless the outcome is Exited or Stopped.
	*Ending
	// Usage is nil if the figures are not known.
	*Usage
	Events []Event `json:"events"`
	// Truncated says that there were more events.
	Truncated bool `json:"truncated,omitempty"`
}

// Ending is how a command ended.
type Ending struct {
	ExitStatus int `json:"exitStatus"`
	// Signal names the one that ended it, where that is known.
	Signal string `json:"signal,omitempty"`
}

// Usage is what a container or a run has used.
type Usage struct {
	CPUSeconds      float64 `json:"cpuSeconds"`
	WallSeconds     float64 `json:"wallSeconds"`
	PeakMemoryBytes uint64  `json:"peakMemoryBytes"`
}

// AddUsage gives the report of a running container its figures so far.
func AddUsage(r *Report, soFar protocol.Exit) { r.Usage = usageOf(soFar) }

// Write puts a result in the file that --report names, and closes that.
func Write[R Report | Run](file *os.File, result *R) error {
	_, err := file.Write(indented(result))
	return errors.Join(err, file.Close())
}

func indented[R Report | Run](result *R) []byte {
	text, _ := json.MarshalIndent(result, "", "  ") // Nothing in a result can fail to encode.
	return append(text, '\n')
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

// seconds prints with three decimals at most, which Duration.Seconds does not.
func seconds(d time.Duration) float64 {
	return float64(d.Round(time.Millisecond).Milliseconds()) / 1000
}

func usageOf(exit protocol.Exit) *Usage {
	return &Usage{CPUSeconds: seconds(exit.CPUTime), WallSeconds: seconds(exit.WallTime), PeakMemoryBytes: exit.PeakMemory}
}

// history is what the entries of a journal add up to.
type history struct {
	header
	events []protocol.Event
	runs   []protocol.RunResult
	// exit or failure is set once it has ended.
	exit                     *protocol.Exit
	failure                  string
	truncated, runsTruncated bool
}

func (h *history) add(e entry) {
	switch {
	case e.Header != nil:
		h.header = *e.Header
	case e.Event != nil:
		h.events = append(h.events, *e.Event)
	case e.Truncated:
		h.truncated = true
	case e.Exit != nil:
		h.exit = e.Exit
	case e.Run != nil:
		h.runs = append(h.runs, *e.Run)
	case e.RunsTruncated:
		h.runsTruncated = true
	case e.Failure != "":
		h.failure = e.Failure
	}
}

func (h *history) hasEnded() bool { return h.exit != nil || h.failure != "" }

func (h *history) report() *Report {
	r := &Report{Version: formatVersion, ID: h.ID, Profile: h.Profile, Created: h.Created, RunsTruncated: h.runsTruncated}
	r.Result, _ = h.result(0)
	for _, run := range h.runs {
		r.Runs = append(r.Runs, wordRun(run, h.Profile))
	}
	slices.SortStableFunc(r.Runs, func(a, b Run) int { return cmp.Compare(a.Number, b.Number) })
	return r
}
