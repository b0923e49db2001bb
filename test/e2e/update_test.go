package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestAMemoryLimitBelowTheUsageIsRefused(t *testing.T) {
	const printLimit = "cd /sys/fs/cgroup; cat memory.max memory.high memory/memory.limit_in_bytes 2>/dev/null | xargs"
	onBoth(t, func(t *testing.T, program string) {
		b := fixture.New(t, fixture.GCC, "sleep", "86400")
		if b.Program = program; program == "runc" && cgroups.IsCgroup2UnifiedMode() {
			t.Skip("runc refuses only on cgroup v1")
		}
		b.Volume("/w")
		b.Start()
		b.Output("head -c 24M /dev/zero >/dev/shm/held; head -c 48M /dev/zero >/w/cached")
		before := b.Output(printLimit)
		for _, limit := range []string{"512", "16m"} {
			fixture.ExpectRefusal(t, b.Call("update", "--memory", limit, "--memory-swap", limit, b.ID), "unable to set memory limit")
		}
		fixture.Expect(t, "the limit", b.Output(printLimit), before)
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
		fixture.ExpectRefusal(t, updateUnified(b, valid+failing), reason)
		fixture.Expect(t, "the limits after "+failing, limits(), before)
	}
}

func memoryLimitMiB(t *testing.T, b *fixture.Bundle) uint64 {
	t.Helper()
	return readStats(t, b).Memory.Usage.Limit >> 20
}

func TestTheVMsSizeIsNoHiddenCeiling(t *testing.T) {
	const hog = "dd bs=200M count=1 </dev/zero >/dev/null 2>&1; exit $?"
	b := fixture.Idle(t)
	b.Configure(`default_memory = "256MiB"`)
	running := b.Start()
	hostBefore := number(t, hostLimit(t, running.PID, "memory.max", "memory.limit_in_bytes"))
	ceiling := memoryLimitMiB(t, b)
	if ceiling < 100 || ceiling >= 200 {
		t.Fatalf("stats give a limit of %d MiB in a VM of 256", ceiling)
	}
	// That is where a program looks, since the guest's total includes its reserve.
	fixture.Expect(t, "memory.max in MiB", number(t, b.Output("cat /sys/fs/cgroup/memory.max"))>>20, int64(ceiling)+1)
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

	for _, limit := range []uint64{3000, 300} {
		b.Must("update", "--memory", fmt.Sprint(limit<<20), b.ID)
		if got := b.Exec(hog); got.Status != 0 || memoryLimitMiB(t, b) != limit {
			t.Errorf("under a limit of %d MiB, shown as %d: %v", limit, memoryLimitMiB(t, b), got)
		}
	}
	if host := number(t, hostLimit(t, running.PID, "memory.max", "memory.limit_in_bytes")); host < hostBefore+2900<<20 {
		t.Errorf("the host's limit went from %d to %d", hostBefore, host)
	}
}
