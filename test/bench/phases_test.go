package bench

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// hostPhases are those in which no guest runs, so that they cost the same on real hardware.
var hostPhases = []string{"monitor started", "guest restored", "sandbox removed"}

// phases collects the milliseconds of each phase of a start, from the runtime's log.
type phases struct {
	order   []string
	samples map[string][]float64
}

// measure returns a measure of `run true`, whose result is the sum of [hostPhases].
func (p *phases) measure(b *testing.B, build func(flags ...string) subject) func() float64 {
	log := b.TempDir() + "/log"
	run := runTrue(b, build("--debug", "--log", log, "--log-format", "json"))
	p.samples = map[string][]float64{}
	return func() (host float64) {
		fixture.WriteFile(b, log, "", 0o644)
		last := time.Now()
		note := func(phase string, at time.Time) {
			if p.samples[phase] == nil {
				p.order = append(p.order, phase)
			}
			took := at.Sub(last).Seconds() * 1000
			if p.samples[phase], last = append(p.samples[phase], took), at; slices.Contains(hostPhases, phase) {
				host += took
			}
		}
		run()
		end := time.Now()
		for line := range strings.Lines(fixture.ReadFile(b, log)) {
			var entry struct {
				Msg  string
				Time time.Time
			}
			fixture.Check(b, json.Unmarshal([]byte(line), &entry))
			if phase, ok := strings.CutPrefix(entry.Msg, "phase: "); ok {
				note(phase, entry.Time)
			}
		}
		note("sandbox removed", end)
		return host
	}
}

func BenchmarkPhases(b *testing.B) {
	heading(b, "The phases of a warm start: the time until each, from the one before")
	var today, release phases
	host := inRounds(runs(7),
		today.measure(b, func(flags ...string) subject { return csbx("", flags...) }),
		release.measure(b, func(flags ...string) subject { return released(b, flags...) }))
	for _, phase := range today.order {
		row(phase, "ms", today.samples[phase])
	}
	againstRelease("the host's phases", "ms", host[0], host[1], 0.5)
}

// BenchmarkList is for what it costs to start the program, which every helper pays too.
func BenchmarkList(b *testing.B) {
	heading(b, "CPU time of `list` on an empty --root, which needs no VM")
	cpuTime := func(program string) func() float64 {
		root := b.TempDir()
		return func() float64 {
			cmd := exec.Command(program, "--root", root, "list")
			fixture.Check(b, cmd.Run())
			return (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds() * 1000
		}
	}
	ms := inRounds(runs(100), cpuTime(fixture.Runtime(b)), cpuTime("runc"))
	atMost("csbx / runc", row("csbx", "ms", ms[0])/row("runc", "ms", ms[1]), 1.3)
}
