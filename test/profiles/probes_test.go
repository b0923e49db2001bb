package profiles

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// probe is a row of probes/expected.tsv.
type probe struct {
	name string
	// results has the expected result under each profile.
	results map[string]string
	// call is what it is killed for, and limit the event that it raises otherwise.
	call, limit string
}

func loadProbes(t *testing.T) (probes []probe) {
	t.Helper()
	table, err := probeFiles.ReadFile("probes/expected.tsv")
	fixture.Check(t, err)
	for _, line := range strings.Split(strings.TrimSpace(string(table)), "\n")[1:] {
		f := strings.Split(line, "\t")
		probes = append(probes, probe{
			name: f[0], results: map[string]string{"c-build": f[1], "c-run": f[2], "c-debug": f[3]}, call: f[4], limit: f[5],
		})
	}
	return probes
}

var errnoLine = regexp.MustCompile(`: errno (\d+) `)

// resultOf puts a probe's output and status in the table's words.
func resultOf(output string, status int) string {
	var errno syscall.Errno
	if match := errnoLine.FindStringSubmatch(output); match != nil {
		_, _ = fmt.Sscan(match[1], &errno)
	}
	switch {
	case status > 128:
		return "killed " + unix.SignalName(syscall.Signal(status-128))
	case status == 0 && errno != 0:
		return "errno " + unix.ErrnoName(errno)
	case status == 0 && strings.HasSuffix(output, ": ok"):
		return "ok"
	}
	return fmt.Sprintf("status %d after %q", status, output)
}

func TestProbes(t *testing.T) {
	all := loadProbes(t)
	for _, profile := range []string{"c-build", "c-run", "c-debug"} {
		t.Run(profile, func(t *testing.T) {
			// c-run allows no shell, so its probes step down from c-build.
			b := confine(t, fixture.Idle(t), strings.Replace(profile, "c-run", "c-build", 1), small, "limits.pids = 32")
			b.Start()
			// The limits on CPU time, memory and the disk are this file's in each case, and are the same for all users.
			probes := slices.DeleteFunc(slices.Clone(all), func(p probe) bool { return p.limit != "-" && p.limit != "pids-limit" })
			if profile != "c-build" {
				runProbes(t, b, profile, "0:0", probes)
			} else if r := runProbes(t, b, profile, "0:0", all); r.CPUSeconds < 2 || r.WallSeconds < 2 || r.PeakMemoryBytes < 48<<20 {
				t.Errorf("the figures are not those of the probes: %+v", r)
			}
			// A filter does not know who calls, but the kernel's other checks do.
			runProbes(t, b, profile, "1000:1000", slices.DeleteFunc(probes, func(p probe) bool { return p.results[profile] == "killed SIGSYS" }))
		})
	}
}

// runProbes runs each as a child of a shell, so each event is one that the exit status
// does not show. It returns the container's report, with only the events of these.
func runProbes(t *testing.T, b *fixture.Bundle, profile, user string, probes []probe) report {
	script, prefix := "cd /tmp\n", map[string]string{"c-run": "/.csbx/run"}[profile]
	for _, p := range probes {
		limit := ""
		if p.limit == "cpu-time-limit" {
			// Only for these: under emulation, honest probes need more.
			limit = "ulimit -S -t 1; ulimit -H -t 2;"
		}
		script += fmt.Sprintf("echo -n '=%[1]s '; (%[2]s exec %[3]s /probes/%[1]s) 2>/dev/null; echo \" $?\"\n", p.name, limit, prefix)
	}
	earlier := len(reportOf(t, b).Events)
	result := b.Exec(script, "--user", user)
	outputs := strings.Split(result.Stdout, "=")[1:]
	if result.Status != 0 || len(outputs) != len(probes) {
		t.Fatal(result)
	}

	r := reportOf(t, b)
	r.Events = r.Events[earlier:]
	for i, p := range probes {
		words := strings.Fields(outputs[i])
		var status int
		_, _ = fmt.Sscan(words[len(words)-1], &status)
		got, want := resultOf(strings.Join(words[1:len(words)-1], " "), status), p.results[profile]
		kind, alternatives, _ := strings.Cut(want, " ")
		if !regexp.MustCompile("^" + kind + " ?(" + alternatives + ")$").MatchString(got) {
			t.Errorf("%s: got %s, want %s", p.name, got, want)
		}
		switch {
		case want == "killed SIGSYS":
			if !r.has("denied-syscall", p.call, p.name) {
				t.Errorf("%s: the report does not name %s", p.name, p.call)
			}
		case p.limit != "-":
			if !r.has(p.limit, map[string]string{"disk-limit": "overlay"}[p.limit], p.name) {
				t.Errorf("%s: the report has no %s", p.name, p.limit)
			}
		case r.has("denied-syscall", p.call, p.name):
			t.Errorf("%s: the report has a call that was not denied", p.name)
		}
	}
	if t.Failed() {
		t.Logf("as %s, the report is %+v", user, r)
	}
	return r
}
