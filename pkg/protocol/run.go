package protocol

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/csbx/csbx/pkg/protocol/units"
)

// Usage says what a running container has used so far. Its Status is unset.
const Usage Method[ContainerID, Exit] = "Usage"

// MaxRunEvents bounds the events in the result of a run.
const MaxRunEvents = 32

// Limit is one of a run's limits, spelt as its flag.
type Limit string

// The limits.
const (
	LimitCPUTime   Limit = "cpu-time"
	LimitWallClock Limit = "wall-clock"
	LimitMemory    Limit = "memory"
	LimitOutput    Limit = "output"
)

// Limits bound all processes of a run together. Zero is no limit of its own.
type Limits struct {
	CPUTime   time.Duration `json:"cpuTime,omitempty"`
	WallClock time.Duration `json:"wallClock,omitempty"`
	// Memory and Output are in bytes. Output counts stdout and stderr together.
	Memory int64 `json:"memory,omitempty"`
	Output int64 `json:"output,omitempty"`
}

// Set reads one limit from the text of its flag.
func (l *Limits) Set(limit Limit, text string) (err error) {
	switch limit {
	case LimitCPUTime:
		l.CPUTime, err = units.ParseDuration(text)
	case LimitWallClock:
		l.WallClock, err = units.ParseDuration(text)
	case LimitMemory:
		l.Memory, err = units.ParseSize(text)
	case LimitOutput:
		l.Output, err = units.ParseSize(text)
	default:
		return fmt.Errorf("unknown limit %q", limit)
	}
	if err != nil {
		return fmt.Errorf("--%s: %w", limit, err)
	}
	// Zero often means "no limit" elsewhere, and a bare 64 megabytes. Neither is guessed at.
	return l.checkLeast(limit)
}

// Check refuses limits that are too small to be meant.
func (l Limits) Check() (err error) {
	for _, limit := range l.given() {
		err = cmp.Or(err, l.checkLeast(limit))
	}
	return err
}

func (l Limits) checkLeast(limit Limit) error {
	least := Limits{CPUTime: time.Millisecond, WallClock: time.Millisecond, Memory: 1 << 20, Output: 1}
	if l.value(limit) < least.value(limit) {
		return fmt.Errorf("%s is too small; give at least %s, or leave the flag out", l.Flag(limit), least.text(limit))
	}
	return nil
}

// Within refuses a limit that is wider than the same one of outer, which
// belongs to whose.
func (l Limits) Within(outer Limits, whose string) error {
	for _, limit := range outer.given() {
		if l.value(limit) > outer.value(limit) {
			return fmt.Errorf("%s is wider than %s limit of %s; a run can only narrow it", l.Flag(limit), whose, outer.text(limit))
		}
	}
	return nil
}

// Flag writes one limit as it is given on a command line.
func (l Limits) Flag(limit Limit) string { return "--" + string(limit) + " " + l.text(limit) }

func (l Limits) given() []Limit {
	all := []Limit{LimitCPUTime, LimitWallClock, LimitMemory, LimitOutput}
	return slices.DeleteFunc(all, func(limit Limit) bool { return l.value(limit) == 0 })
}

func (l Limits) value(limit Limit) int64 {
	switch limit {
	case LimitCPUTime:
		return int64(l.CPUTime)
	case LimitWallClock:
		return int64(l.WallClock)
	case LimitMemory:
		return l.Memory
	}
	return l.Output
}

func (l Limits) text(limit Limit) string {
	if limit == LimitCPUTime || limit == LimitWallClock {
		return time.Duration(l.value(limit)).String()
	}
	return units.FormatSize(l.value(limit))
}

// RunResult is how a run ended. It covers the runs that were started inside it.
type RunResult struct {
	// Number counts the container's runs from 1, in the order of their start.
	Number  int     `json:"number"`
	Command string  `json:"command"`
	Exit    Exit    `json:"exit"`
	Events  []Event `json:"events,omitempty"`
	// Truncated says that there were more events.
	Truncated bool `json:"truncated,omitempty"`
	// Routine is for an exec with no limit and no --report, such as a health check.
	Routine bool `json:"routine,omitempty"`
}

// Culprit returns the run whose events may account for the status.
func (r RunResult) Culprit() int { return cmp.Or(r.Exit.EndedBy, r.Number) }

// Fit drops events until the result fits in a message. The last stays.
func (r *RunResult) Fit() {
	const restOfNotice = 1024
	for len(r.Events) > 1 {
		if body, _ := json.Marshal(r); len(body) <= MaxMessageSize-restOfNotice {
			return
		}
		last := len(r.Events) - 1
		r.Events, r.Truncated = slices.Delete(r.Events, last-1, last), true
	}
}

// RunReceipt answers a [RunResult] once it is in the container's report. The
// host words it, so that it reads the same inside the container and outside.
type RunReceipt struct {
	Number int `json:"number"`
	// Line is for the run's stderr, if there is something to say.
	Line string `json:"line,omitempty"`
	// Report is the content of the file that --report names.
	Report string `json:"report"`
}
