package firecracker

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/test/unit"
)

func TestNoSnapshotFollowsOneThatMayHaveLostPages(t *testing.T) {
	for failure, refusesNext := range map[string]bool{
		"Cannot write memory file: Cannot dump memory: No space left on device (os error 28)": false,
		"Cannot perform sync_all on the snapshot backing file: I/O error":                     false,
		"Cannot perform sync_all on the memory backing file: I/O error":                       true,
		"A message of a later release":                                                        true,
	} {
		dir := t.TempDir()
		listener, err := net.Listen("unix", filepath.Join(dir, apiName))
		unit.Check(t, err)
		var failed atomic.Bool
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/snapshot/create" || failed.Swap(true) {
				w.WriteHeader(http.StatusNoContent)
				return
			}
			http.Error(w, fmt.Sprintf(`{"fault_message":"Create snapshot error: %s"}`, failure), http.StatusBadRequest)
		})}
		go func() { _ = server.Serve(listener) }()
		s := &saver{&vm{}, vmm.SaverFiles{nil, nil}, newAPI((&jail{root: dir}).dial)}
		_, first := s.Save(context.Background())
		_, next := s.Save(context.Background())
		if first == nil || !strings.Contains(first.Error(), failure) || (next != nil) != refusesNext {
			t.Errorf("%q gave %v, and the next one gave %v", failure, first, next)
		}
		s.Close()
		unit.Check(t, server.Close())
	}
}
