package e2e

import (
	"slices"
	"testing"

	"github.com/csbx/csbx/pkg/setup"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestCheckTriesAWarmStart(t *testing.T) {
	got := fixture.Shell(t, "true").Call("--warm-start=true", "check", "--json")
	summary := fixture.Decode[struct{ Checks []setup.Result }](t, got.Stdout)
	if !slices.ContainsFunc(summary.Checks, func(r setup.Result) bool { return r.Name == "warm start" && r.Status == setup.Passed }) {
		t.Error(got)
	}
}

func TestAFailureHasItsCodeInAJSONLog(t *testing.T) {
	result := fixture.Shell(t, "true").Call("--log-format", "json", "kill", "missing")
	entry := fixture.Decode[struct{ Level, Msg, Code string }](t, result.Stderr)
	if entry.Level != "error" || entry.Code != "not-exist" || entry.Msg != "container does not exist" {
		t.Errorf("got %v", result)
	}
}
