package e2e

import (
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestAMemoryLimitBelowTheUsageIsRefused(t *testing.T) {
	const printLimit = "cd /sys/fs/cgroup; cat memory.max memory.high memory/memory.limit_in_bytes 2>/dev/null | xargs"
	onBoth(t, func(t *testing.T, idle func() *fixture.Bundle) {
		b := idle()
		if b.Program == "runc" && cgroups.IsCgroup2UnifiedMode() {
			t.Skip("runc refuses only on cgroup v1")
		}
		b.Volume("/w")
		b.Start()
		b.Output("head -c 24M /dev/zero >/dev/shm/held; head -c 48M /dev/zero >/w/cached")
		before := b.Output(printLimit)
		for _, limit := range []string{"512", "16m"} {
			if got := b.Call("update", "--memory", limit, "--memory-swap", limit, b.ID); got.Status == 0 || !strings.Contains(got.Stderr, "unable to set memory limit") {
				t.Errorf("--memory %s: %v", limit, got)
			}
		}
		if after := b.Output(printLimit); after != before {
			t.Errorf("the limit was %q, and is %q", before, after)
		}
		// Neither a refused limit comes back with the next update, nor does the cache stand in its way.
		b.Must("update", "--pids-limit", "50", b.ID)
		b.Must("update", "--memory", "48m", b.ID)
		if got := b.Output(printLimit); got != "50331648\n" && got != "50331648 max\n" {
			t.Errorf("the limit is %q", got)
		}
	})
}

func TestAFailedUpdateChangesNothing(t *testing.T) {
	b := fixture.Idle(t)
	pid := b.Start().PID
	limits := func() string {
		return b.Output(printLimits+"; cat memory.high memory.low cpuset.cpus.effective") + hostFile(t, pid, "cpu.max", "cpu.cfs_quota_us") +
			hostFile(t, pid, "cpu.weight", "cpu.shares") + hostFile(t, pid, "cpuset.cpus.effective", "cpuset.cpus")
	}
	before := limits()
	const valid = `"cpu.max": "50000 100000", "cpu.weight": "7", "pids.max": "40", "cpuset.cpus": "0", "memory.low": "1M", "memory.high": "90M", `
	for failing, reason := range map[string]string{
		`"memory.max": "512"`:                         "unable to set memory limit",
		`"memory.max": "100M", "memory.no_such": "1"`: "memory.no_such",
	} {
		if got := updateUnified(b, valid+failing); got.Status == 0 || !strings.Contains(got.Stderr, reason) {
			t.Errorf("%s: %v", failing, got)
		}
		if after := limits(); after != before {
			t.Errorf("%s: the limits were\n%sand are\n%s", failing, before, after)
		}
	}
}
