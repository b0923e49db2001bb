// Package known compares csbx with runc on a suite, given a list of the tests on
// which they are known to differ. A difference that is not on the list fails, and
// so does one on it that has gone, so that the list shrinks.
package known

import (
	"slices"
	"strings"
	"testing"
)

// List names tests, by the reason that they share. A star at either end of a name
// stands for any text.
type List map[string][]string

func matches(pattern, name string) bool {
	if end, ok := strings.CutPrefix(pattern, "*"); ok {
		return strings.HasSuffix(name, end)
	}
	if start, ok := strings.CutSuffix(pattern, "*"); ok {
		return strings.HasPrefix(name, start)
	}
	return name == pattern
}

// Reason returns the one given for a test, if any.
func (l List) Reason(name string) string {
	for reason, patterns := range l {
		if slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, name) }) {
			return reason
		}
	}
	return ""
}

// MustBeAmong ends the test if the list names something that the suite lacks.
func (l List) MustBeAmong(t testing.TB, names []string) {
	t.Helper()
	for _, patterns := range l {
		for _, pattern := range patterns {
			if !slices.ContainsFunc(names, func(name string) bool { return matches(pattern, name) }) {
				t.Fatalf("a list names %q, and the suite has no such test", pattern)
			}
		}
	}
}

// Outcome is how one of a suite's tests ended on one runtime.
type Outcome struct {
	Passed bool
	Output string
}

// Judge takes csbx's outcome of a test that passes on runc.
func (l List) Judge(t testing.TB, name string, got Outcome) {
	t.Helper()
	switch reason := l.Reason(name); {
	case got.Passed && reason != "":
		t.Errorf("%s now passes on csbx: take it off the known differences, where it is under %q", name, reason)
	case reason != "":
		t.Logf("%s is a known difference: %s", name, reason)
	case !got.Passed:
		t.Errorf("%s passes on runc, and not on csbx:\n%.6000s", name, got.Output)
	}
}

// Score counts the outcomes of a suite.
type Score struct {
	differences         List
	ran, onRunc, onCSBX int
}

// NewScore makes a score that is logged when the test ends.
func NewScore(t testing.TB, differences List) *Score {
	s := &Score{differences: differences}
	t.Cleanup(func() {
		t.Logf("of %d tests, runc passes %d; of those, csbx passes %d", s.ran, s.onRunc, s.onCSBX)
		if s.ran > 1 && s.onRunc == 0 {
			t.Errorf("runc passes nothing, so nothing was compared")
		}
	})
	return s
}

// Compare judges one test. It asks for csbx's outcome only if the test passes on runc.
func (s *Score) Compare(t testing.TB, name string, onRunc Outcome, onCSBX func() Outcome) {
	t.Helper()
	if s.ran++; !onRunc.Passed {
		t.Logf("%s does not pass on runc: %.600s", name, onRunc.Output)
		return
	}
	s.onRunc++
	got := onCSBX()
	if got.Passed {
		s.onCSBX++
	}
	s.differences.Judge(t, name, got)
}
