package e2e

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// The manual says that these directories may be removed at any time.
func TestStartsAndRestoresWorkWhileTheCachesAreRemoved(t *testing.T) {
	data := t.TempDir()
	var remover sync.WaitGroup
	defer remover.Wait()
	done := make(chan struct{})
	defer close(done)
	remover.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(10 * time.Millisecond):
			}
			for _, name := range []string{"templates", "filters", "unpacked"} {
				_ = os.RemoveAll(filepath.Join(data, name)) // It fails if csbx has just added to it.
			}
		}
	})
	b := underAProfile(t, fixture.Shell(t, "echo kept >/mark; echo ready; exec sleep 86400"))
	b.Env = []string{"CSBX_DATA_DIR=" + data}
	b.Start().AwaitOutput("ready")
	b.Restore(b.Checkpoint())
	expect(t, b.Exec("cat /mark"), fixture.Result{Stdout: "kept\n"})
	if left, err := os.ReadDir(filepath.Join(data, "restoring")); err != nil || len(left) > 0 {
		t.Errorf("the restore has left %v (%v)", left, err)
	}
}
