package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func memoryLimitMiB(t *testing.T, b *fixture.Bundle) uint64 {
	t.Helper()
	var stats struct {
		Data struct {
			Memory struct{ Usage struct{ Limit uint64 } }
		}
	}
	fixture.Check(t, json.Unmarshal([]byte(b.Must("events", "--stats", b.ID)), &stats))
	return stats.Data.Memory.Usage.Limit >> 20
}

func TestTheVMsSizeIsNoHiddenCeiling(t *testing.T) {
	const hog = "dd bs=200M count=1 </dev/zero >/dev/null 2>&1; exit $?"
	b, config := fixture.Idle(t), filepath.Join(t.TempDir(), "config.toml")
	fixture.WriteFile(t, config, `default_memory = "256MiB"`, 0o644)
	b.Flags = []string{"--config", config}
	running := b.Start()
	ceiling := memoryLimitMiB(t, b)
	if ceiling < 100 || ceiling >= 200 {
		t.Fatalf("stats give a limit of %d MiB in a VM of 256", ceiling)
	}
	told := fmt.Sprintf("was killed at the %d MiB that its VM has for containers; give the container a memory limit", ceiling)
	got := b.Exec(hog)
	if got.Status != 137 || strings.Count(got.Stderr, told) != 1 || !strings.Contains(got.Stderr, "default_memory") {
		t.Errorf("got %v", got)
	}
	fixture.Eventually(t, "the container's log tells of it too", func() bool {
		return strings.Contains(fixture.ReadFile(t, running.StderrPath), told)
	})

	// At a limit of its own there is nothing to tell, as under runc.
	b.Must("update", "--memory", "32m", b.ID)
	if got := b.Exec(hog); got.Status != 137 || strings.Contains(got.Stderr, "csbx:") || memoryLimitMiB(t, b) != 32 {
		t.Errorf("got %v", got)
	}

	if !fixture.OnFirecracker() {
		expectRefusal(t, b.Call("update", "--memory", "300m", b.ID), "cannot grow: that takes Firecracker")
		return
	}
	hostBefore := number(t, hostLimit(t, running.PID, "memory.max", "memory.limit_in_bytes"))
	for _, limit := range []uint64{300, 3000} {
		b.Must("update", "--memory", fmt.Sprint(limit<<20), b.ID)
		if got := b.Exec(hog); got.Status != 0 || memoryLimitMiB(t, b) != limit {
			t.Errorf("under a limit of %d MiB, shown as %d: %v", limit, memoryLimitMiB(t, b), got)
		}
	}
	if host := number(t, hostLimit(t, running.PID, "memory.max", "memory.limit_in_bytes")); host < hostBefore+2900<<20 {
		t.Errorf("the host's limit went from %d to %d", hostBefore, host)
	}
}
