package kubernetes

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// differences are the specs that pass on runc and cannot on csbx, each with
// the words of its failure. docs/kubernetes.md gives the reasons.
var differences = map[string]string{
	"runtime should support HostPID":                                                        "hostPID",
	"runtime should support HostIpc is true":                                                "to contain substring",
	"runtime should support HostNetwork is true":                                            "hostNetwork",
	"runtime should support portforward in host network":                                    "hostNetwork",
	"should support non-recursive readonly mounts":                                          "Read-only file system",
	"mount with 'rslave' should support propagation from host to container":                 "should not be zero",
	"mount with 'rshared' should support propagation from host to container and vice versa": "should not be zero",

	"should support recursive readonly mounts":                                    notAsked,
	"should reject a recursive readonly mount with PROPAGATION_HOST_TO_CONTAINER": notAsked,
	"should reject a recursive readonly mount with PROPAGATION_BIDIRECTIONAL":     notAsked,
	"should reject a recursive readonly mount with ReadOnly: false":               notAsked,
}

// notAsked is why a spec skips itself: containerd 2.1 asks only runc's shim for its features.
const notAsked = "runtime does not implement recursive readonly mounts"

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

	var passed, known int
	pattern := regexp.MustCompile(strings.Join(wanted, "|"))
	for _, s := range critest(t, "csbx", pattern.String()) {
		switch words, listed := differences[s.LeafNodeText]; {
		case !pattern.MatchString(s.name()):
		case s.State == "passed":
			passed++
		case listed && strings.Contains(s.Failure.Message, words):
			known++
		default:
			t.Errorf("%s passes on runc, and has %s on csbx: %.1500s", s.name(), s.State, s.Failure.Message)
		}
	}
	t.Logf("runc passes %d specs; of those, csbx passes %d, and %d are known differences", len(wanted), passed, known)
	if passed+known != len(wanted) {
		t.Fail()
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
