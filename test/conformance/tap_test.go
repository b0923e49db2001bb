package conformance

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

var (
	tapPlan   = regexp.MustCompile(`^1\.\.(\d+)`)
	tapResult = regexp.MustCompile(`^(not )?ok \d+( -)?( # SKIP)?`)
	tapError  = regexp.MustCompile(`"error": ".*"`)
)

// outcome is what a program's TAP lines say. Its exit status is 0 even when a check fails.
type outcome struct {
	passed, skipped int
	// fault is empty if the program ran all of its plan and nothing failed.
	fault string
}

func readTAP(output string) outcome {
	var o outcome
	var failed []string
	planned, hasPlan := 0, false
	for line := range strings.Lines(output) {
		if match := tapPlan.FindStringSubmatch(line); match != nil {
			// A program may print several.
			count, _ := strconv.Atoi(match[1]) // The pattern admits only digits.
			planned, hasPlan = planned+count, true
		}
		switch match := tapResult.FindStringSubmatch(line); {
		case match == nil:
		case match[1] != "":
			failed = append(failed, strings.TrimSpace(line))
		case match[3] != "":
			o.skipped++
		default:
			o.passed++
		}
	}
	switch {
	case len(failed) > 0:
		o.fault = strings.Join(failed, "; ")
	case !hasPlan:
		o.fault = "it ended without a plan"
	case planned == 0:
		// The programs for hooks plan no checks, and report only in a diagnostic.
		o.fault = tapError.FindString(output)
	case planned != o.passed+o.skipped:
		o.fault = fmt.Sprintf("it ran %d of %d checks", o.passed+o.skipped, planned)
	}
	return o
}

func TestReadTAP(t *testing.T) {
	for output, want := range map[string]outcome{
		"TAP version 13\nok 1 - a\nok 2 # SKIP b\n1..2\n": {passed: 1, skipped: 1},
		"ok 1 - a\nnot ok 2 - b\n1..2\n":                  {passed: 1, fault: "not ok 2 - b"},
		"1..2\nok 1 - a\n":                                {passed: 1, fault: "it ran 1 of 2 checks"},
		"1..1\n  ---\n  ok 1 - quoted\n":                  {fault: "it ran 0 of 1 checks"},
		"  \"error\": \"late\"\n1..0\n":                   {fault: `"error": "late"`},
		"":                                                {fault: "it ended without a plan"},
	} {
		if got := readTAP(output); got != want {
			t.Errorf("readTAP(%q) = %+v, want %+v", output, got, want)
		}
	}
}
