package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/setup"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestCheckTriesAWarmStart(t *testing.T) {
	warmStart := func(dataDir string) setup.Result {
		cmd := fixture.Shell(t, "true").Command("check", "--json")
		cmd.Env = append(os.Environ(), "CSBX_DATA_DIR="+dataDir, "CSBX_WARM_START=true")
		output, err := cmd.Output()
		var summary struct{ Checks []setup.Result }
		fixture.Check(t, json.Unmarshal(output, &summary))
		for _, result := range summary.Checks {
			if result.Name == "warm start" {
				return result
			}
		}
		t.Fatalf("%v, and no warm start in %s", err, output)
		return setup.Result{}
	}
	if result := warmStart(fixture.DataDir()); result.Status != setup.Passed {
		t.Errorf("got %+v", result)
	}
	blocked := t.TempDir()
	fixture.WriteFile(t, filepath.Join(blocked, "templates"), "", 0o644)
	if result := warmStart(blocked); result.Status != setup.Warning || !strings.Contains(result.Detail, "templates") {
		t.Errorf("with no place for a template: got %+v", result)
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
