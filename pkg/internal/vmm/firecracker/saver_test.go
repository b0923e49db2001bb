package firecracker

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/test/unit"
)

func TestAFailedSnapshotKeepsWhatTheNextOneNeeds(t *testing.T) {
	const full = "Cannot write memory file: Cannot dump memory: No space left on device (os error 28)"
	for _, c := range []struct {
		before, failure, after string
		refusesNext            bool
	}{
		{"", full, "", false},
		{"earlier", full, "earlier+", false},
		{"earlier", "Cannot perform sync_all on the snapshot backing file: I/O error", "earlier+", false},
		{"earlier", "Cannot perform sync_all on the memory backing file: I/O error", "", true},
		{"earlier", "A message of a later release", "", true},
	} {
		dir := t.TempDir()
		memory, createErr := os.Create(filepath.Join(dir, savedMemory))
		listener, err := net.Listen("unix", filepath.Join(dir, apiName))
		unit.Check(t, createErr, err, os.WriteFile(memory.Name(), []byte(c.before), 0o600))
		var failed atomic.Bool
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/snapshot/create" || failed.Swap(true) {
				w.WriteHeader(http.StatusNoContent)
				return
			}
			_, _ = memory.WriteAt([]byte("+"), int64(len(c.before)))
			http.Error(w, fmt.Sprintf(`{"fault_message":"Create snapshot error: %s"}`, c.failure), http.StatusBadRequest)
		})}
		go func() { _ = server.Serve(listener) }()
		s := &saver{&vm{}, vmm.SaverFiles{nil, memory}, newAPI((&jail{root: dir}).dial)}
		_, first := s.Save(context.Background())
		left, err := os.ReadFile(memory.Name())
		_, next := s.Save(context.Background())
		if first == nil || !strings.Contains(first.Error(), c.failure) || string(left) != c.after || (next != nil) != c.refusesNext {
			t.Errorf("%q gave %v, left %q, and the next one gave %v", c.failure, first, left, next)
		}
		s.Close()
		unit.Check(t, err, server.Close())
	}
}
