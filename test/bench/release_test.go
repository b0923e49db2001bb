package bench

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// These bound the time of today's build, as a multiple of the last release's.
const (
	slowdown      = 1.1
	startSlowdown = 1.33
)

// released is the last release of csbx, with its own guest.
func released(b *testing.B, flags ...string) subject {
	program := fixture.Released(b, "bin", "csbx-runtime")
	return subject{"released", func(bundle *fixture.Bundle) {
		bundle.Program = program
		csbx("", flags...).apply(bundle)
	}}
}

// againstRelease judges by the ratios within rounds, which the host's drift between rounds leaves alone.
func againstRelease(name, unit string, today, release []float64, bound float64) {
	row(name+", today", unit, today)
	row(name+", released", unit, release)
	var percents []float64
	for round := range today {
		percents = append(percents, 100*today[round]/release[round])
	}
	atMost(name+", today / released", row(name+", today of released, by round", "%", percents)/100, bound)
}

func BenchmarkReleaseStart(b *testing.B) {
	heading(b, "A warm start to exit of `true`, against the last release")
	samples := inRounds(runs(21), runTrue(b, csbx("")), runTrue(b, released(b)))
	againstRelease("start", "ms", samples[0], samples[1], startSlowdown)
}

func BenchmarkReleaseBuild(b *testing.B) {
	heading(b, "Building libyaml, against the last release")
	profile := []string{"--profile", "c-build"}
	subjects := []subject{csbx(""), released(b), csbx("", profile...), released(b, profile...)}
	samples := inTurns(b, runs(3), libyamlSteps(b), func() (builders []*builder) {
		for _, s := range subjects {
			builders = append(builders, startBuilder(b, s))
		}
		return builders
	})
	againstRelease("build", "s", samples[0], samples[1], slowdown)
	againstRelease("under c-build", "s", samples[2], samples[3], slowdown)
}

func BenchmarkReleaseRead(b *testing.B) {
	heading(b, "Reading 256 MiB from a bind mount, against the last release")
	const parts, mib = 4, 64
	subjects := []subject{csbx(""), released(b)}
	dir := b.TempDir()
	onHost(b, `head -c "$2"M /dev/urandom >"$1/big"`, dir, strconv.Itoa(parts*mib))
	var steps []string
	for n := range parts {
		steps = append(steps, fmt.Sprintf("dd status=none bs=1M skip=%d count=%d if=/w/big", n*mib, mib))
	}
	samples := inTurns(b, runs(5), steps, func() (readers []*builder) {
		for _, s := range subjects {
			reader := newBuilder(b, s, "sleep 1d")
			reader.Bind(dir, "/w")
			reader.Start()
			readers = append(readers, reader)
		}
		return readers
	})
	againstRelease("read", "s", samples[0], samples[1], slowdown)
}
