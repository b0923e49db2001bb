package upgrade

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// first has what 0.1.0 stored and printed. It stands for users' disks, and so must never change.
const first = "testdata/0.1.0"

func TestWhatTheFirstReleaseStoredOpensWhole(t *testing.T) {
	b, copied := fixture.Idle(t), filepath.Join(t.TempDir(), "copy")
	fixture.Check(t, os.CopyFS(copied, os.DirFS(first)))
	b.StateRoot, b.Env = copied+"/root", []string{"CSBX_DATA_DIR=" + copied + "/data"}
	for _, subcommand := range []string{"state", "report"} {
		expectAllOf(t, subcommand, fixture.ReadFile(t, filepath.Join(first, subcommand+".out")), b.Must(subcommand, "job"))
	}
	expectProfilesLoad(t, first+"/profiles")
}
