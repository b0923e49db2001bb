package outside

import (
	"slices"
	"strings"
	"testing"
)

// reasons lists tests by the reason that they share. A bats test is "FILE: TITLE".
// A star at either end of a name stands for any text.
type reasons map[string][]string

func matches(pattern, name string) bool {
	if end, ok := strings.CutPrefix(pattern, "*"); ok {
		return strings.HasSuffix(name, end)
	}
	if start, ok := strings.CutSuffix(pattern, "*"); ok {
		return strings.HasPrefix(name, start)
	}
	return name == pattern
}

// of returns the reason given for a test, if any.
func (r reasons) of(name string) string {
	for reason, patterns := range r {
		if slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, name) }) {
			return reason
		}
	}
	return ""
}

// mustBeAmong ends the test if the table names something that the suite lacks.
func (r reasons) mustBeAmong(t *testing.T, known []string) {
	t.Helper()
	for _, patterns := range r {
		for _, pattern := range patterns {
			if !slices.ContainsFunc(known, func(name string) bool { return matches(pattern, name) }) {
				t.Fatalf("a table names %q, and the suite has no such test", pattern)
			}
		}
	}
}
