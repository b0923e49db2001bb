package security

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestAReportOutlivesOtherContainersOfItsID(t *testing.T) {
	exitStatus := func(result fixture.Result) string {
		var report struct{ ExitStatus *int }
		if json.Unmarshal([]byte(result.Stdout), &report) != nil || report.ExitStatus == nil {
			return result.String()
		}
		return strconv.Itoa(*report.ExitStatus)
	}
	expect := func(when string, b *fixture.Bundle, want string) {
		t.Helper()
		fixture.Expect(t, "the report "+when, exitStatus(b.Call("report", b.ID)), want)
	}
	first, second := shell(t, "exit 7"), shell(t, "exit 8")
	second.ID = first.ID
	first.Run()
	withoutRoot := func() string {
		cmd := first.Command()
		cmd.Args = []string{first.Program, "report", first.ID}
		output, _ := cmd.CombinedOutput() // The text tells.
		return string(output)
	}
	if got := withoutRoot(); exitStatus(fixture.Result{Stdout: got}) != "7" {
		t.Errorf("with no --root: %s", got)
	}

	first.Spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/bin/false"}}}
	expectFailure(t, first.Run(), "createRuntime hook")
	expect("after a hook has failed", first, "7")
	first.Spec.Hooks, first.Spec.Process.Args = nil, []string{"/missing"}
	expectFailure(t, first.Run(), "no such file")
	expect("after the guest has refused", first, "7")

	second.Run()
	expect("after a run under another root", first, "7")
	expect("under that root", second, "8")
	if got := withoutRoot(); !strings.Contains(got, "--root "+first.StateRoot) || !strings.Contains(got, "--root "+second.StateRoot) {
		t.Errorf("with no --root: %s", got)
	}
}
