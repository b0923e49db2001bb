package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// clone runs a container on the templates in data, and returns what it knows
// of randomness, and how its guest came to be.
func clone(t *testing.T, data string) (random, log string) {
	b := fixture.Shell(t, `date +%s; cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum`).WithMemory(64)
	b.Env, b.Flags = []string{"CSBX_DATA_DIR=" + data}, []string{"--debug", "--log", b.Dir + "/log"}
	before := time.Now().Unix()
	result := b.Run()
	now, random, _ := strings.Cut(result.Stdout, "\n")
	if seconds, _ := strconv.ParseInt(now, 10, 64); result.Status != 0 || seconds < before-1 || seconds > time.Now().Unix()+1 {
		t.Errorf("a run that began at %d gave %v", before, result)
	}
	return random, fixture.ReadFile(t, b.Dir+"/log")
}

func TestWarmStart(t *testing.T) {
	const booted, restored = "guest booted", "guest restored"
	data := t.TempDir()
	var randoms, logs [2]string
	var runs sync.WaitGroup
	for i := range randoms {
		runs.Go(func() { randoms[i], logs[i] = clone(t, data) })
	}
	runs.Wait()
	if both := logs[0] + logs[1]; strings.Count(both, booted) != 1 || strings.Count(both, restored) != 2 {
		t.Fatalf("two first starts should share one boot:\n%s", both)
	}
	for line := range strings.Lines(randoms[0]) {
		if strings.Contains(randoms[1], line) {
			t.Errorf("two clones share %q", line)
		}
	}
	states, err := filepath.Glob(data + "/templates/*/state")
	if err != nil || len(states) != 1 {
		t.Fatalf("the templates are %v: %v", states, err)
	}

	t.Run("a damaged template is made anew", func(t *testing.T) {
		fixture.Check(t, os.Truncate(filepath.Join(filepath.Dir(states[0]), "memory"), 4096))
		if _, log := clone(t, data); !strings.Contains(log, booted) {
			t.Error(log)
		}
	})
}

func TestAnIdleSandbox(t *testing.T) {
	b := fixture.Idle(t)
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/m", Options: []string{"size=256m"}})
	b.Spec.Linux.MaskedPaths = nil
	b.Start()
	// A guest with a periodic tick costs the host CPU time while it is idle.
	t.Run("can stop its tick", func(t *testing.T) {
		expect(t, b.In(t).Exec(`awk '/hres_active/ {print $3}' /proc/timer_list | sort -u`), fixture.Result{Stdout: "1\n"})
	})
	// With it, a clone's kernel now and then dies of a double fault.
	t.Run("avoids cmpxchg16b", func(t *testing.T) {
		if fixture.OnFirecracker() && !fixture.InLab() {
			t.Skip("only emulation gets that instruction wrong")
		}
		expect(t, b.In(t).Exec(`grep -ow -m 1 -e cx8 -e cx16 /proc/cpuinfo`), fixture.Result{Stdout: "cx8\n"})
	})
	t.Run("has huge pages only in the VMM", func(t *testing.T) { expectHugePagesOnlyInTheVMM(t, b.In(t)) })
	t.Run("gives freed memory back", func(t *testing.T) { expectFreedMemoryBack(t, b.In(t)) })
}

func expectFreedMemoryBack(t *testing.T, b *fixture.Bundle) {
	const usedMiB = 192
	pids := b.HostPIDs()
	residentMiB := func() (total int) {
		for _, pid := range pids {
			pages, _ := strconv.Atoi(strings.Fields(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/statm", pid)))[1])
			total += pages * os.Getpagesize() >> 20
		}
		return total
	}
	b.Output(fmt.Sprintf("dd if=/dev/zero of=/m/f bs=1M count=%d", usedMiB))
	full := residentMiB()
	b.Output("rm /m/f")
	fixture.Eventually(t, "half of the freed memory is back", func() bool { return residentMiB() < full-usedMiB/2 })
}

func TestClonesOfATemplateHaveScratchDisksOfTheirOwn(t *testing.T) {
	for range 2 {
		b := underAProfile(fixture.Shell(t, `test ! -e /left; head -c 1m /dev/urandom >/left; sync; dd if=/left iflag=direct bs=1M status=none | cmp - /left`))
		b.Spec.Process.Args = slices.Insert(b.Spec.Process.Args, 1, "-e")
		expect(t, b.Run(), fixture.Result{})
	}
	if disks, err := filepath.Glob(fixture.DataDir() + "/templates/*/disk"); err != nil || len(disks) == 0 {
		t.Errorf("the templates have the disks %q: %v", disks, err)
	}
}

func expectHugePagesOnlyInTheVMM(t *testing.T, b *fixture.Bundle) {
	var allowed []int
	for _, pid := range b.HostPIDs() {
		if strings.Contains(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/status", pid)), "THP_enabled:\t1") {
			allowed = append(allowed, pid)
		}
	}
	if len(allowed) != 1 || allowed[0] == b.State().Pid {
		t.Errorf("of %v, these may: %v", b.HostPIDs(), allowed)
	}
}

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
	b := underAProfile(fixture.Shell(t, "echo kept >/mark; echo ready; exec sleep 86400"))
	b.Env = []string{"CSBX_DATA_DIR=" + data}
	b.Start().AwaitOutput("ready")
	b.Restore(b.Checkpoint())
	expect(t, b.Exec("cat /mark"), fixture.Result{Stdout: "kept\n"})
	if left, err := os.ReadDir(filepath.Join(data, "restoring")); err != nil || len(left) > 0 {
		t.Errorf("the restore has left %v (%v)", left, err)
	}
}
