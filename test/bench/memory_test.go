package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	idleSandboxes = 10
	// settleTime is enough for the last sandbox to be idle too.
	settleTime = 5 * time.Second
)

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
	time.Sleep(settleTime)
	totals, parts := make([]float64, len(bundles)), map[string][]float64{}
	names := []string{"monitor", "file server", "VMM"}
	for i, bundle := range bundles {
		pids := bundle.HostPIDs()
		slices.Sort(pids) // The order in which they were started.
		for j, pid := range pids {
			mib := fixture.MemoryMiB(b, pid)
			totals[i], parts[names[j]] = totals[i]+mib, append(parts[names[j]], mib)
		}
	}
	for _, name := range names {
		row(name, "MiB", parts[name])
	}
	if total := row("the whole sandbox", "MiB", totals); fixture.OnFirecracker() {
		atMost("MiB for a sandbox", total, targetMiB)
	}
}

func BenchmarkReleaseMemory(b *testing.B) {
	heading(b, "Host memory (PSS) of an idle sandbox, against the last release")
	n := runs(4)
	for _, kind := range []subject{
		{"no limit", func(*fixture.Bundle) {}},
		{"a limit of 64 MiB", func(bundle *fixture.Bundle) { bundle.WithMemory(64) }},
		csbx("under c-build", "--profile", "c-build"),
	} {
		var bundles []*fixture.Bundle
		for _, build := range []subject{csbx(""), released(b)} {
			s := subject{kind.name, func(bundle *fixture.Bundle) { kind.apply(bundle); build.apply(bundle) }}
			runTrue(b, s)
			for range n {
				bundles = append(bundles, idle(b, s))
			}
		}
		time.Sleep(settleTime)
		var mib []float64
		for _, bundle := range bundles {
			mib = append(mib, bundle.HostMemoryMiB())
		}
		for _, bundle := range bundles {
			bundle.Must("delete", "--force", bundle.ID)
		}
		againstRelease(kind.name, "MiB", mib[:n], mib[n:], slowdown)
	}
}

// unlimited starts a container that could take so many GiB, and no more of this host.
func unlimited(b *testing.B, gib int) (bundle *fixture.Bundle, volume string) {
	fixture.NeedMemory(b, gib<<10)
	bundle = fixture.New(b, fixture.GCC, "sleep", "1d")
	csbx("").apply(bundle)
	bundle.Configure(fmt.Sprintf("max_memory = '%dGiB'", gib))
	volume = bundle.Volume("/w")
	bundle.Start()
	return bundle, volume
}

func BenchmarkMemoryAfterReading(b *testing.B) {
	heading(b, "Host memory (PSS) of a sandbox with no limit that has read 8 GiB of files")
	bundle, volume := unlimited(b, 10)
	onHost(b, `for n in $(seq 64); do truncate -s 128M "$1/$n"; done`, volume)
	row("reading", "s", []float64{seconds(b, bundle.Exec(timed("cat /w/*")))})
	atMost("MiB in use", bundle.HostMemoryMiB(), 2048)
}

func BenchmarkMemoryGivenBack(b *testing.B) {
	heading(b, "Host memory (PSS) of a sandbox with no limit whose job takes 3 GiB, and frees it")
	bundle, _ := unlimited(b, 4)
	row("before", "MiB", []float64{bundle.HostMemoryMiB()})
	row("taking it", "s", []float64{seconds(b, bundle.Exec(timed("dd status=none if=/dev/zero bs=3G count=1 iflag=fullblock")))})
	freed := time.Now()
	for _, after := range []time.Duration{0, 10 * time.Second, 20 * time.Second, 40 * time.Second} {
		time.Sleep(time.Until(freed.Add(after)))
		row(fmt.Sprint("after ", after), "MiB", []float64{bundle.HostMemoryMiB()})
	}
}
