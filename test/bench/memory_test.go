package bench

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

var pssLine = regexp.MustCompile(`Pss:\s+(\d+) kB`)

const idleSandboxes = 10

func BenchmarkMemory(b *testing.B) {
	heading(b, "Host memory (PSS) of an idle sandbox, among 10")
	s := csbx("")
	runTrue(b, s) // So that none of the ten has also made the template.
	var bundles []*fixture.Bundle
	for range idleSandboxes {
		bundles = append(bundles, idle(b, s))
	}
	memoryRows(b, bundles, 40)
}

func BenchmarkCloneMemory(b *testing.B) {
	heading(b, "Host memory (PSS) of an idle clone of a checkpoint under c-build, among 10")
	saved, image := savedIdle(b, csbx("under c-build", "--profile", "c-build"))
	var clones []*fixture.Bundle
	for range idleSandboxes {
		clone := saved.Twin()
		clone.Restore(image)
		clones = append(clones, clone)
	}
	memoryRows(b, clones, 24)
}

// memoryRows takes the target for Firecracker. QEMU has none.
func memoryRows(b *testing.B, bundles []*fixture.Bundle, targetMiB float64) {
	time.Sleep(5 * time.Second) // By then the last one is idle too.
	totals, parts := make([]float64, len(bundles)), map[string][]float64{}
	names := []string{"monitor", "file server", "VMM"}
	for i, bundle := range bundles {
		pids := bundle.HostPIDs()
		slices.Sort(pids) // The order in which they were started.
		for j, pid := range pids {
			kib, _ := strconv.ParseFloat(pssLine.FindStringSubmatch(fixture.ReadFile(b, fmt.Sprintf("/proc/%d/smaps_rollup", pid)))[1], 64)
			if !fixture.OnFirecracker() && j == len(names)-1 {
				kib += unmappedGuestKiB(b, pid)
			}
			totals[i], parts[names[j]] = totals[i]+kib/1024, append(parts[names[j]], kib/1024)
		}
	}
	for _, name := range names {
		row(name, "MiB", parts[name])
	}
	if total := row("the whole sandbox", "MiB", totals); fixture.OnFirecracker() {
		atMost("MiB for a sandbox", total, targetMiB)
	}
}

// unmappedGuestKiB is the part of QEMU's copy of the snapshot that it has not
// touched yet. PSS leaves that out, but the host pays for it.
func unmappedGuestKiB(b *testing.B, pid int) float64 {
	var blocks, mapped float64
	_, err := fmt.Sscan(onHost(b, `stat -Lc %b "$(find /proc/$1/fd -lname '*guest-memory*' | head -n 1)"; awk '/^RssShmem/ {print $2}' /proc/$1/status`,
		strconv.Itoa(pid)), &blocks, &mapped)
	fixture.Check(b, err)
	return blocks/2 - mapped
}
