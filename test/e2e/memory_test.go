package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

//go:embed testdata/hog.c
var hogSource string

// withHog gives a container /hog, and a tmpfs of no stated size on /t.
func withHog(t *testing.T, b *fixture.Bundle) *fixture.Bundle {
	b.Bind(fixture.Compile(t, "hog", hogSource, "-pthread"), "/hog", "ro")
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/t"})
	return b
}

func TestAJobWithNoLimitOutgrowsItsGuest(t *testing.T) {
	const mib, mostMiB = 2300, 2600
	fixture.NeedMemory(t, mostMiB)
	b := withHog(t, fixture.Idle(t))
	b.Configure(fmt.Sprintf("max_memory = '%dm'", mostMiB))
	pid := b.Start().PID
	expect(t, b.Exec(fmt.Sprint("/hog threads ", mib)), fixture.Result{})
	fixture.Expect(t, "the limit in the stats", memoryLimitMiB(t, b), mostMiB)
	expect(t, b.Exec("/hog tmpfs 1100"), fixture.Result{})
	expectRefusal(t, b.Exec("/hog gigantic 1024"), "Cannot allocate memory")
	// Whatever its guest does, the host gives the sandbox little more than max_memory.
	if host := number(t, hostLimit(t, pid, "memory.max", "memory.limit_in_bytes")) >> 20; host < mostMiB || host > mostMiB+2048 {
		t.Errorf("the host's limit is %d MiB", host)
	}
}

func TestMemoryFollowsTheJob(t *testing.T) {
	fixture.Long(t)
	mib := 6 << 10
	if fixture.InLab() {
		mib = 2500
	}
	fixture.NeedMemory(t, mib+512)
	for _, way := range []string{"threads", "populate", "tmpfs"} {
		t.Run(way, func(t *testing.T) {
			b := withHog(t, fixture.Idle(t))
			b.Configure(fmt.Sprintf("max_memory = '%dm'", mib+512))
			b.Start()
			expect(t, b.Exec(fmt.Sprintf("/hog %s %d", way, mib)), fixture.Result{})
			if way != "threads" {
				return
			}
			fixture.Eventually(t, "what was freed has gone back to the host", func() bool { return b.HostMemoryMiB() < 1024 })
			if got := b.Exec(fmt.Sprint("/hog threads ", mib+1024)); got.Status != 137 || !strings.Contains(got.Stderr, "max_memory") {
				t.Errorf("beyond max_memory: %v", got)
			}
		})
	}
}

func TestPageCacheStaysOutOfTheHostsMemory(t *testing.T) {
	fixture.Long(t)
	fixture.NeedMemory(t, 4<<10)
	b := fixture.Idle(t)
	b.Configure("max_memory = '4GiB'")
	file := filepath.Join(b.Volume("/w"), "holes")
	fixture.WriteFile(t, file, "", 0o644)
	fixture.Check(t, os.Truncate(file, 3<<30))
	b.Start()
	b.Output("dd if=/w/holes of=/dev/null bs=1M")
	if mib := b.HostMemoryMiB(); mib > 2048 {
		t.Errorf("the sandbox has %.0f MiB in use", mib)
	}
}

func TestAGuestThatHasGrownIsSavedAndGrowsOn(t *testing.T) {
	fixture.Long(t)
	fixture.NeedMemory(t, 3<<10)
	b := withHog(t, fixture.Shell(t, "until [ -s /t/go ]; do sleep 1; done; exec /hog hold $(cat /t/go)")).WithMemory(64)
	b.Configure("max_memory = '3GiB'")
	running := b.Start()
	first := number(t, b.Output(printMemoryMiB))
	b.Must("update", "--memory", "-1", b.ID)
	b.Output(fmt.Sprintf("echo %d >/t/go", first+50))
	running.AwaitOutput("held")
	t.Logf("the guest started with %d MiB, and has %s", first, b.Output(printMemoryMiB))
	image := b.Checkpoint()
	clone := b.Twin()
	clone.Spec.Linux.Resources.Memory = nil
	restored := clone.Restore(image)
	saved := number(t, clone.Output(printMemoryMiB))
	clone.Must("update", "--memory", fmt.Sprint(saved, "m"), clone.ID)
	if now := number(t, clone.Output("/hog threads 512 && "+printMemoryMiB)); now <= saved {
		t.Errorf("the clone's guest went from %d MiB to %d", saved, now)
	}
	clone.Must("kill", clone.ID, "USR1")
	expect(t, restored.Wait(), fixture.Result{})
}

func TestAWorkloadGetsItsLimitBeside32CPUs(t *testing.T) {
	fixture.Long(t)
	if fixture.InLab() {
		t.Skip("the lab host is too slow for 32 vCPUs")
	}
	const script = `grep -c ^processor /proc/cpuinfo; /hog populate 122 && echo fits; exec /hog populate 130`
	b := withHog(t, fixture.Shell(t, script)).WithMemory(128)
	// The runtime counts the host's CPUs in this file.
	online, wrapper := filepath.Join(b.Dir, "online"), filepath.Join(b.Dir, "runtime")
	fixture.WriteFile(t, online, "0-191\n", 0o644)
	fixture.WriteFile(t, wrapper, fmt.Sprintf(`#!/bin/sh
exec unshare -m sh -c 'mount --bind %s /sys/devices/system/cpu/online && exec %s "$@"' sh "$@"`, online, b.Program), 0o755)
	b.Program = wrapper
	// A kill for lack of memory in the VM would be explained on stderr.
	expect(t, b.Run(), fixture.Result{Stdout: "32\nfits\n", Status: 137})
}
