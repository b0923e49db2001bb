package bench

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// runTrue returns a measure of `run true`, after one run to fill the caches.
func runTrue(b *testing.B, s subject) func() float64 {
	bundle := fixture.New(b, fixture.Busybox, "true")
	s.apply(bundle)
	bundle.Save()
	bundle.Must("run", bundle.ID)
	return func() float64 { return milliseconds(func() { bundle.Must("run", bundle.ID) }) }
}

// inRounds has the measures take turns, which spreads the host's drift over all of them.
// Each goes first as often.
func inRounds(rounds int, measures ...func() float64) [][]float64 {
	samples := make([][]float64, len(measures))
	for round := range rounds {
		for turn := range measures {
			i := (round + turn) % len(measures)
			samples[i] = append(samples[i], measures[i]())
		}
	}
	return samples
}

func BenchmarkStart(b *testing.B) {
	heading(b, "Start to exit of `true`")
	names := []string{"csbx, warm", "csbx, cold", "csbx, warm, under c-build"}
	measures := []func() float64{runTrue(b, csbx("")), runTrue(b, csbx("", "--warm-start=false")), runTrue(b, csbx("", "--profile", "c-build"))}
	rowsInTurns(runs(7), names, measures...)
	for _, s := range slices.Concat(
		minimal(b, "csbx, warm, minimal kernel"), minimal(b, "csbx, cold, minimal kernel", "--warm-start=false"), others(),
	) {
		row(s.name, "ms", repeat(runs(5), runTrue(b, s)))
	}
	// The counts are of a whole machine, and only the lab host runs no other VM.
	if fixture.InLab() {
		for i, name := range names {
			exitRows(b, name, measures[i])
		}
	}
}

func idle(b *testing.B, s subject) *fixture.Bundle {
	bundle := fixture.Idle(b)
	s.apply(bundle)
	bundle.Start()
	return bundle
}

func BenchmarkExec(b *testing.B) {
	heading(b, "exec of `true`")
	for _, s := range append([]subject{csbx("csbx")}, others()...) {
		bundle := idle(b, s)
		row(s.name, "ms", repeat(runs(9), func() float64 { return milliseconds(func() { bundle.Must("exec", bundle.ID, "/bin/true") }) }))
		// runsc's delete waits until its orphans have been reaped, which falls to this process.
		for _, pid := range strings.Fields(onHost(b, `pgrep -P $PPID -f '^runsc-gofer' || true`)) {
			gofer, _ := strconv.Atoi(pid)
			go syscall.Wait4(gofer, nil, 0, nil) //nolint:errcheck // Only its end matters.
		}
	}
}

func BenchmarkLoad(b *testing.B) {
	const sandboxes = 40
	heading(b, "A warm start beside idle sandboxes")
	measure := runTrue(b, csbx(""))
	alone := row("with none", "ms", repeat(runs(7), measure))
	for range sandboxes {
		idle(b, csbx(""))
	}
	atMost("with 40 / with none", row("with 40", "ms", repeat(runs(7), measure))/alone, 1.3)
}
