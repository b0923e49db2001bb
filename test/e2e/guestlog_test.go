package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestLibcontainersWarningsReachTheLog(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		b := fixture.Idle(t)
		log := filepath.Join(b.Dir, "log")
		b.Program, b.Flags = program, []string{"--log", log, "--log-format", "json"}
		caps := b.Spec.Process.Capabilities
		caps.Bounding = append(caps.Bounding, "CAP_NOPE")
		b.Start()
		expectWarning := func(name string) {
			t.Helper()
			text := fixture.ReadFile(t, log)
			for line := range strings.Lines(text) {
				if strings.Contains(line, `"level":"warning"`) && strings.Contains(line, "ignoring unknown") && strings.Contains(line, name) {
					return
				}
			}
			t.Errorf("no warning names %s in %s", name, text)
		}
		expectWarning("CAP_NOPE")
		expect(t, b.Exec("true", "--cap", "CAP_NEVER"), fixture.Result{})
		expectWarning("CAP_NEVER")
	})
}

// Engines give 126 for the phrase, and must not for any other failure.
func TestAFolderAsTheCommandIsPermissionDenied(t *testing.T) {
	b := fixture.New(t, fixture.Busybox, "./w/folder")
	fixture.WriteFile(t, b.Volume("/w")+"/folder/file", "", 0o644)
	expectRefusal(t, b.Run(), "is a directory", "permission denied")

	b.Spec.Process.Args = []string{"sleep", "86400"}
	b.Start()
	b.Output("mkdir /dev/shm/folder")
	for command, denied := range map[string]bool{"/bin": true, "/dev/shm/folder": true, "/bin/absent": false} {
		if got := b.Call("exec", b.ID, command); got.Status == 0 || strings.Contains(got.Stderr, "permission denied") != denied {
			t.Errorf("%s: got %v", command, got)
		}
	}
}
