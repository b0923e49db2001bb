package bench

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

const judgeLimits = "--cpu-time 10s --wall-clock 1m --memory 64m --output 1m"

// runsInARow is a script that starts count limited runs of true.
func runsInARow(count int) string {
	return fmt.Sprintf(`i=0; while [ $((i += 1)) -le %d ]; do /.csbx/run %s --report /tmp/result /bin/true || exit; done`, count, judgeLimits)
}

// rowsInTurns prints a row for each measure, and returns their medians. The first turn fills the caches.
func rowsInTurns(turns int, names []string, measures ...func() float64) (medians []float64) {
	samples := inRounds(turns+1, measures...)
	for i, name := range names {
		medians = append(medians, row(name, "ms", samples[i][1:]))
	}
	return medians
}

func BenchmarkRuns(b *testing.B) {
	heading(b, "Runs of `true`, with all four limits and a report")
	confined := idle(b, csbx("", "--profile", "c-build"))
	call := func(bundle *fixture.Bundle, args ...string) func() float64 {
		return func() float64 { return milliseconds(func() { bundle.Must(args...) }) }
	}
	for _, s := range []struct {
		name   string
		bundle *fixture.Bundle
	}{{"under c-build", confined}, {"with no profile", idle(b, csbx(""))}} {
		limited := append(strings.Fields("exec "+judgeLimits), "--report", s.bundle.Dir+"/result", s.bundle.ID, "/bin/true")
		medians := rowsInTurns(runs(21), []string{"a plain exec, " + s.name, "a limited exec, " + s.name},
			call(s.bundle, "exec", s.bundle.ID, "/bin/true"), call(s.bundle, limited...))
		atMost("limited / plain, "+s.name, medians[1]/medians[0], 1.3)
	}

	// The exec around them is timed too, and shared out.
	const batch = 50
	medians := rowsInTurns(runs(7), []string{"do", "/.csbx/run, from a script"},
		call(confined, "do", "--", "true"),
		func() float64 { return call(confined, "exec", confined.ID, "sh", "-c", runsInARow(batch))() / batch })
	atLeast("do / a run by /.csbx/run", medians[0]/medians[1], 20)
}

func BenchmarkRunsMemory(b *testing.B) {
	heading(b, "The guest's memory over 1,000 runs, after 200 to settle")
	bundle := idle(b, csbx("", "--profile", "c-build"))
	// A container cannot see the agent. Beside a sleep and this shell, anonymous
	// memory is all the agent's, the relay's and init's.
	const show = `; awk '/^AnonPages/ {a = $2} /^(SUnreclaim|Percpu)/ {k += $2} END {print a, k}' /proc/meminfo`
	var agent []float64
	for done := 0; done <= 1000; done += 200 {
		var mebibytes [2]float64
		for i, field := range strings.Fields(bundle.Output(runsInARow(200) + show)) {
			kibibytes, err := strconv.ParseFloat(field, 64)
			fixture.Check(b, err)
			mebibytes[i] = kibibytes / 1024
		}
		fmt.Printf("   %-46s %9.1f MiB    (and %.1f MiB of the kernel's)\n", fmt.Sprintf("the guest's own programs, after %d", done), mebibytes[0], mebibytes[1])
		agent = append(agent, mebibytes[0])
	}
	atMost("MiB of growth", agent[len(agent)-1]-agent[0], 1)
}
