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
	tables, _, _ := strings.Cut(string(summary), "\n<details>")
	return tables, err
}

func TestSummary(t *testing.T) {
	got, err := summarize(t, `==> Building 3 programs
cpu: Some CPU
BenchmarkStart
BenchmarkStart/csbx_warm-4   	       1	        61.5 ms	 3 exits
BenchmarkFiles/a|b/runc-4
what it printed
       1	   9 s
BenchmarkStart/runc-4        	       1	        20.0 ms
12 345 files
--- FAIL: BenchmarkMemory
`)
	const want = `## Benchmarks

On Some CPU.

### Start

| case | result |
|---|---|
| csbx warm | 61.5 ms, 3 exits |
| runc | 20.0 ms |

### Files

| case | result |
|---|---|
| a\|b/runc | 9 s |

**A benchmark has failed, so these figures are not complete.**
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
