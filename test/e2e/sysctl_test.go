package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// onHostWith makes the runtime read these values in place of the machine's
// sysctls. They are plain files, in a mount namespace that only it has.
func onHostWith(t *testing.T, b *fixture.Bundle, sysctls map[string]string) {
	dir, script := t.TempDir(), ""
	for name, value := range sysctls {
		fixture.WriteFile(t, filepath.Join(dir, name), value+"\n", 0o644)
		script += fmt.Sprintf("mount --bind %s/%s /proc/sys/%[2]s; ", dir, name)
	}
	b.Program = filepath.Join(dir, "runtime")
	fixture.WriteFile(t, b.Program, fmt.Sprintf("#!/bin/sh\nexec unshare --mount sh -ec '%sexec \"$@\"' sh %s \"$@\"\n", script, fixture.Runtime(t)), 0o755)
}

func TestTheGuestHasAtLeastTheHostsKernelLimits(t *testing.T) {
	expect := func(b *fixture.Bundle, want string) {
		t.Helper()
		got := b.Output("cd /proc/sys; cat vm/max_map_count fs/inotify/max_user_instances fs/inotify/max_user_watches kernel/pid_max; ulimit -Hn")
		if got := strings.Join(strings.Fields(got), " "); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	b := fixture.Idle(t)
	b.Spec.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1024, Hard: 2000000}}
	onHostWith(t, b, map[string]string{
		"vm/max_map_count": "262144", "fs/inotify/max_user_instances": "8192", "fs/inotify/max_user_watches": "100",
		"kernel/pid_max": "4194304", "fs/nr_open": "2000000",
	})
	b.Start()
	expect(b, "262144 8192 65536 4194304 2000000")

	clone := b.Twin()
	onHostWith(t, clone, map[string]string{"vm/max_map_count": "1048576", "fs/inotify/max_user_instances": "128", "fs/inotify/max_user_watches": "524288"})
	clone.Restore(b.Checkpoint())
	expect(clone, "1048576 8192 524288 4194304 2000000")
}
