package outside

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/known"
)

var (
	batsTest = regexp.MustCompile(`(?m)^@test "(.*)" \{$`)
	batsPass = regexp.MustCompile(`(?m)^ok 1 .*$`)
)

// TestBats runs runc's integration tests.
func TestBats(t *testing.T) {
	files, err := filepath.Glob(filepath.Join(suite(t, "runc"), "tests/integration/*.bats"))
	fixture.Check(t, err)
	titles := map[string][]string{}
	var names []string
	for _, file := range files {
		for _, match := range batsTest.FindAllStringSubmatch(fixture.ReadFile(t, file), -1) {
			titles[file] = append(titles[file], match[1])
			names = append(names, batsGroup(file)+": "+match[1])
		}
	}
	// A test that was renamed must not slip out of the list of those never to run.
	batsLeftOut.MustBeAmong(t, names)
	batsDifferences.MustBeAmong(t, names)

	score := known.NewScore(t, batsDifferences)
	for _, file := range files {
		t.Run(batsGroup(file), func(t *testing.T) {
			for _, title := range titles[file] {
				t.Run(title, func(t *testing.T) {
					name := batsGroup(file) + ": " + title
					if reason := batsLeftOut.Reason(name); reason != "" {
						t.Skipf("left out, since %s", reason)
					}
					score.Compare(t, name, bats(t, runc(t), file, title), func() known.Outcome {
						return bats(t, fixture.Runtime(t), file, title)
					})
				})
			}
		})
	}
}

func batsGroup(file string) string {
	return strings.TrimSuffix(filepath.Base(file), ".bats")
}

// bats runs one test in namespaces and a cgroup tree of its own: the tests use
// fixed names, and a failed one leaves containers and mounts behind.
func bats(t *testing.T, runtime, file, title string) known.Outcome {
	t.Helper()
	host := daemon.NewHost(t)
	// A small VM is restored sooner.
	fixture.WriteFile(t, host.Dir+"/config.toml", `default_memory = "256MiB"`, 0o644)
	host.Env = append(host.Env, "RUNC="+runtime, "TMPDIR="+host.Dir, "CSBX_CONFIG="+host.Dir+"/config.toml",
		"FILE="+file, "FILTER=^"+regexp.QuoteMeta(title)+"$")
	// The tests count on a controlling terminal. If script's input ended, it would type into that.
	const script = `mkfifo idle; timeout -s KILL "$1" script -qec 'bats --tap --filter "$FILTER" "$FILE" >tap 2>&1' /dev/null <>idle`
	// A test that hangs is ended before the host's patience is, and so counts as failed.
	result := host.Run(t, "", "sh", "-ec", script, "sh", fmt.Sprint(0.9*daemon.Patience().Seconds()))
	tap := fixture.ReadFile(t, host.Dir+"/tap")
	if !strings.HasPrefix(tap, "1..1\n") {
		t.Fatalf("bats did not find just this test: %s", tap)
	}
	verdict := batsPass.FindString(tap)
	return known.Outcome{Passed: result.Status == 0 && verdict != "" && !strings.Contains(verdict, " # skip"), Output: tap}
}
