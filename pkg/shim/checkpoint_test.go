package shim

import (
	"fmt"
	"os"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

func TestARestoredTaskLeavesTheSavedOnesCgroup(t *testing.T) {
	const config = `{"later":9007199254740993,"linux":{"cgroupsPath":%q}}`
	for given, want := range map[string]string{
		"/default/saved": "/default/clone", "/default/clone": "/default/clone", "/docker/saved": "/docker/saved", "a.slice:b:c": "a.slice:b:c", "": "",
	} {
		dir := t.TempDir()
		unit.Check(t, os.WriteFile(dir+"/config.json", fmt.Appendf(nil, config, given), 0o600), useOwnCgroup(dir, "default", "clone"))
		if got, err := os.ReadFile(dir + "/config.json"); string(got) != fmt.Sprintf(config, want) {
			t.Errorf("%s became %s: %v", given, got, err)
		}
	}
}
