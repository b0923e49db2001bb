package protocol

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"
)

func TestLimitsAreReadAsInProfiles(t *testing.T) {
	for _, tc := range []struct {
		limit       Limit
		text, fault string
		want        Limits
	}{
		{LimitCPUTime, "250ms", "", Limits{CPUTime: 250 * time.Millisecond}},
		{LimitWallClock, "1.5", "", Limits{WallClock: 1500 * time.Millisecond}},
		{LimitMemory, "64MiB", "", Limits{Memory: 64 << 20}},
		{LimitOutput, "1", "", Limits{Output: 1}},
		{LimitCPUTime, "999us", "give at least 1ms", Limits{}},
		{LimitWallClock, "-1s", "not a length of time", Limits{}},
		{LimitMemory, "256", "give at least 1MiB", Limits{}},
		{LimitOutput, "0", "give at least 1B", Limits{}},
		{"pids", "1", "unknown limit", Limits{}},
	} {
		var got Limits
		err := got.Set(tc.limit, tc.text)
		if tc.fault == "" && (err != nil || got != tc.want) || tc.fault != "" && !strings.Contains(fmt.Sprint(err), tc.fault) {
			t.Errorf("--%s %s: got %+v, %v", tc.limit, tc.text, got, err)
		}
	}
	if (Limits{Memory: -1}).Check() == nil {
		t.Error("a negative limit passes")
	}
}

func TestLimitsOnlyNarrow(t *testing.T) {
	outer := Limits{CPUTime: time.Second, Memory: 1 << 30}
	for inner, fits := range map[Limits]bool{
		{}: true, outer: true, {WallClock: time.Hour}: true, {CPUTime: time.Second + 1}: false, {Memory: 2 << 30}: false,
	} {
		if err := inner.Within(outer, "its"); (err == nil) != fits {
			t.Errorf("%+v: %v", inner, err)
		}
	}
}

func TestAResultFitsInAMessageWithItsLastEvent(t *testing.T) {
	var result RunResult
	for pid := range MaxRunEvents {
		result.Events = append(result.Events, Event{PID: pid, Detail: strings.Repeat("x", 4<<10)})
	}
	result.Fit()
	if err := Write(io.Discard, Notice{Run: &result, Exit: &Exit{}}); err != nil || !result.Truncated || result.Events[len(result.Events)-1].PID != MaxRunEvents-1 {
		t.Errorf("%d events are left: %v", len(result.Events), err)
	}
}
