// Package github tests the scripts that the workflows depend on.
package github

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

func summarize(t *testing.T, output string) (string, error) {
	path := filepath.Join(t.TempDir(), "bench.txt")
	unit.Check(t, os.WriteFile(path, []byte(output), 0o644))
	summary, err := exec.Command("./summary", path).Output()
	return string(summary), err
}

func TestSummary(t *testing.T) {
	got, err := summarize(t, `==> Building 3 programs
   what apt says
BenchmarkStart
== The start
   csbx  61.5 ms
   -> csbx / runc  3.07  at most 2: MISSED
BenchmarkStart-4   	       1	 9000 ns/op
--- FAIL: BenchmarkMemory
    memory_test.go:1: why
`)
	const want = `## Benchmarks

**A benchmark has failed, so these figures are not complete.**

### The start

    csbx  61.5 ms
    -> csbx / runc  3.07  at most 2: MISSED
`
	if got != want || err != nil {
		t.Errorf("got %v and\n%s", err, got)
	}
	if got, err := summarize(t, "PASS\n"); err == nil {
		t.Errorf("with no results it has succeeded:\n%s", got)
	}
}

func TestQEMUIsNoFallbackForAFirecrackerThatIsAskedFor(t *testing.T) {
	broken := t.TempDir()
	for _, name := range []string{"firecracker", "jailer"} {
		unit.Check(t, os.Symlink("/bin/false", filepath.Join(broken, name)))
	}
	for _, dir := range []string{t.TempDir(), broken} {
		for wanted, ran := range map[string]bool{"firecracker": false, "": true} {
			cmd := exec.Command("../lab/with-vmm", dir, "sh", "-c", "echo ran on $CSBX_VMM")
			cmd.Env = append(os.Environ(), "CSBX_VMM="+wanted)
			output, err := cmd.CombinedOutput()
			if (err == nil) != ran || strings.Contains(string(output), "ran on qemu") != ran {
				t.Errorf("with CSBX_VMM=%s: %v: %s", wanted, err, output)
			}
		}
	}
}

func TestOnlyAnAdvisoryThatIsExplainedPasses(t *testing.T) {
	for script, passes := range map[string]bool{
		`echo No vulnerabilities found.`:                                                true,
		`echo 'Vulnerability #1: GO-2026-5064'; exit 3`:                                 true,
		`printf 'Vulnerability #%s\n' '1: GO-2026-5064' '2: GO-2026-506'; exit 3`:       false,
		`echo 'Vulnerability #1: GO-2026-5064'; echo the database has gone >&2; exit 1`: false,
		`echo in a new format; exit 3`:                                                  false,
	} {
		if output, err := exec.Command("./vulncheck", "sh", "-c", script).CombinedOutput(); (err == nil) != passes {
			t.Errorf("%s: %v: %s", script, err, output)
		}
	}
}
