package hostsync

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestKernelLimitsAreOnlyRaised(t *testing.T) {
	files := map[string]struct{ before, after string }{
		"vm/max_map_count":            {"65530", "262144"},
		"fs/file-max":                 {"1048576", "9223372036854775807"},
		"fs/inotify/max_user_watches": {"65536", "65536"},
		"fs/nr_open":                  {"1048576", "1048576"},
		"kernel/yama/ptrace_scope":    {"0", "0"},
	}
	dir, tree := t.TempDir(), fstest.MapFS{}
	for name, file := range files {
		tree[name] = &fstest.MapFile{Data: []byte(file.before + "\n")}
	}
	if err := os.CopyFS(dir, tree); err != nil {
		t.Fatal(err)
	}
	refused := raiseLimitsIn(dir, protocol.KernelLimits{
		"vm/max_map_count": 262144, "fs/file-max": 1<<63 - 1, "fs/inotify/max_user_watches": 8192,
		"kernel/yama/ptrace_scope": 3, "fs/aio-max-nr": 1 << 20,
	})
	if len(refused.Lines) > 0 {
		t.Errorf("refused: %q", refused.Lines)
	}
	for name, file := range files {
		if got, _ := os.ReadFile(filepath.Join(dir, name)); strings.TrimSpace(string(got)) != file.after {
			t.Errorf("%s is %q, want %s", name, got, file.after)
		}
	}
}
