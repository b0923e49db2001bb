package profiles

import (
	"fmt"
	"regexp"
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

// TestProbes runs every probe as a child of a shell, so each event in the
// report is one that the exit status does not show.
func TestProbes(t *testing.T) {
	// c-run allows no shell, so its probes step down from c-build.
	for _, profile := range []string{"c-build", "c-run", "c-debug"} {
		for _, uid := range []uint32{0, 1000} {
			t.Run(fmt.Sprintf("%s/uid %d", profile, uid), func(t *testing.T) { testProbes(t, profile, uid) })
		}
	}
}

func testProbes(t *testing.T, profile string, uid uint32) {
	container, prefix := profile, ""
	if profile == "c-run" {
		container, prefix = "c-build", "/.csbx/run"
	}
	probes := loadProbes(t)
	script := "cd /tmp\n"
	for _, p := range probes {
		limit := ""
		if p.limit == "cpu-time-limit" {
			// Only for these: under emulation, honest probes need more.
			limit = "ulimit -S -t 1; ulimit -H -t 2;"
		}
		script += fmt.Sprintf("echo -n '=%[1]s '; (%[2]s exec %[3]s /probes/%[1]s) 2>/dev/null; echo \" $?\"\n", p.name, limit, prefix)
	}
	b := confine(t, fixture.Shell(t, script), container, small, "limits.pids = 32", "disk.size = '16m'")
	b.Spec.Process.User.UID, b.Spec.Process.User.GID = uid, uid
	result := b.Run()
	outputs := strings.Split(result.Stdout, "=")[1:]
	if result.Status != 0 || len(outputs) != len(probes) {
		t.Fatal(result)
	}

	r := reportOf(t, b)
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
	if r.Outcome != "exited" || r.CPUSeconds < 3 || r.WallSeconds < 3 || r.PeakMemoryBytes < 48<<20 {
		t.Error("the report's figures are not those of this run")
	}
	if t.Failed() {
		t.Logf("report: %+v", r)
	}
}
