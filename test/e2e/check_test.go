package e2e

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/csbx/csbx/pkg/setup"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestCheckTriesAWarmStart(t *testing.T) {
	got := fixture.Shell(t, "true").Call("--warm-start=true", "check", "--json")
	var summary struct{ Checks []setup.Result }
	fixture.Check(t, json.Unmarshal([]byte(got.Stdout), &summary))
	if !slices.ContainsFunc(summary.Checks, func(r setup.Result) bool { return r.Name == "warm start" && r.Status == setup.Passed }) {
		t.Error(got)
	}
}

func TestAFailureHasItsCodeInAJSONLog(t *testing.T) {
	result := fixture.Shell(t, "true").Call("--log-format", "json", "kill", "missing")
	var entry struct{ Level, Msg, Code string }
	fixture.Check(t, json.Unmarshal([]byte(result.Stderr), &entry))
	if entry.Level != "error" || entry.Code != "not-exist" || entry.Msg != "container does not exist" {
		t.Errorf("got %v", result)
	}
}
