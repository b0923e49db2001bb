package kubernetes

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/known"
)

// differences are the specs that pass on runc and cannot on csbx, by the words of
// their failure. docs/internals/conformance.md gives the reasons.
var differences = known.List{
	"hostPID":               {"runtime should support HostPID"},
	"to contain substring":  {"runtime should support HostIpc is true"},
	"hostNetwork":           {"runtime should support HostNetwork is true", "runtime should support portforward in host network"},
	"Read-only file system": {"should support non-recursive readonly mounts"},
	"should not be zero": {
		"mount with 'rslave' should support propagation from host to container",
		"mount with 'rshared' should support propagation from host to container and vice versa",
	},
	// These skip themselves: containerd 2.1 asks only runc's shim for its features.
	"runtime does not implement recursive readonly mounts": {
		"should support recursive readonly mounts", "should reject a recursive readonly mount with *",
	},
}

// longForm skips a test that only `make test-cri` runs. It returns the pattern of critest's specs to run.
func longForm(t *testing.T) string {
	focus := os.Getenv("CSBX_TEST_CRI")
	if focus == "" {
		t.Skip("this takes long: run it through `make test-cri`")
	}
	return focus
}

// TestCritest requires of csbx every spec that passes on runc.
func TestCritest(t *testing.T) {
	focus := longForm(t)
	var wanted []string
	t.Run("runc", func(t *testing.T) {
		states := map[string]int{}
		for _, s := range critest(t, "runc", focus) {
			states[s.State]++
			if s.State == "passed" {
				wanted = append(wanted, regexp.QuoteMeta(s.name())+"$")
			} else if s.State != "skipped" {
				t.Logf("fails on runc: %s: %.300s", s.name(), s.Failure.Message)
			}
		}
		t.Logf("runc: %v", states)
	})
	if len(wanted) == 0 {
		t.Fatal("runc passes nothing, so nothing was compared")
	}

	ran, passed := 0, 0
	pattern := regexp.MustCompile(strings.Join(wanted, "|"))
	for _, s := range critest(t, "csbx", pattern.String()) {
		if !pattern.MatchString(s.name()) {
			continue
		}
		if ran++; s.State == "passed" {
			passed++
		} else if words := differences.Reason(s.LeafNodeText); !strings.Contains(s.Failure.Message, words) {
			t.Errorf("%s fails without the words %q: %.1500s", s.name(), words, s.Failure.Message)
		}
		differences.Judge(t, s.LeafNodeText, known.Outcome{Passed: s.State == "passed", Output: s.name() + " has " + s.State + ": " + s.Failure.Message})
	}
	if t.Logf("runc passes %d specs; of those, csbx passes %d", len(wanted), passed); ran != len(wanted) {
		t.Errorf("only %d ran on csbx", ran)
	}
}

// spec is an entry of Ginkgo's report.
type spec struct {
	ContainerHierarchyTexts    []string
	LeafNodeType, LeafNodeText string
	State                      string
	Failure                    struct{ Message string }
}

func (s spec) name() string {
	return strings.Join(s.ContainerHierarchyTexts, " ") + " " + s.LeafNodeText
}

func critest(t *testing.T, handler, focus string) (specs []spec) {
	t.Helper()
	n := newNode(t, containerd2, handler)
	report := filepath.Join(n.Dir, "report.json")
	cmd := n.Command(t.Context(), "critest", "--runtime-handler", handler,
		"--ginkgo.focus", focus, "--ginkgo.json-report", report, "--ginkgo.timeout", "5h", "--ginkgo.no-color")
	log, err := os.Create(filepath.Join(n.Dir, "critest.log"))
	fixture.Check(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	t.Logf("critest runs on %s; its progress is in %s", handler, log.Name())
	// It fails if any spec does. The report says which.
	runErr := cmd.Run()
	data, err := os.ReadFile(report)
	if err != nil {
		t.Fatalf("critest: %v\n%s", runErr, fixture.ReadFile(t, log.Name()))
	}
	var suites []struct{ SpecReports []spec }
	fixture.Check(t, json.Unmarshal(data, &suites))
	for _, suite := range suites {
		for _, s := range suite.SpecReports {
			if s.LeafNodeType == "It" {
				specs = append(specs, s)
			}
		}
	}
	return specs
}
