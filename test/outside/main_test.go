// Package outside runs other people's suites on runc and on csbx. What passes on
// runc must pass on csbx, unless differences_test.go says why it may not.
package outside

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) {
	fixture.Main(m)
}

// suite returns the folder in which make has built the pinned version of a suite.
func suite(t *testing.T, name string) string {
	t.Helper()
	for dir := range strings.FieldsSeq(os.Getenv("CSBX_TEST_SUITES")) {
		if strings.HasPrefix(filepath.Base(dir), name+"@") {
			return dir
		}
	}
	t.Skipf("this test needs %s: run it through `make test-outside`", name)
	return ""
}

// runc returns the runtime to compare with: the one that the bats tests were written for.
func runc(t *testing.T) string {
	t.Helper()
	return filepath.Join(suite(t, "runc"), "runc")
}

// outcome is how one of a suite's tests ended on one runtime.
type outcome struct {
	passed bool
	output string
}

// score compares the runtimes, test by test.
type score struct {
	mayDiffer reasons

	ran, onRunc, onCSBX, excepted int
}

// newScore makes a score that is logged when the test ends.
func newScore(t *testing.T, mayDiffer reasons) *score {
	s := &score{mayDiffer: mayDiffer}
	t.Cleanup(func() {
		t.Logf("of %d tests, runc passes %d; of those, csbx passes %d, and %d are known differences", s.ran, s.onRunc, s.onCSBX, s.excepted)
		if s.ran > 1 && s.onRunc == 0 {
			t.Error("runc passes nothing, so nothing was compared")
		}
	})
	return s
}

// compare judges one test, and tells note of one that it excuses. It asks for
// csbx's outcome only if the test passes on runc.
func (s *score) compare(t *testing.T, note func(...any), name string, onRunc outcome, onCSBX func() outcome) {
	t.Helper()
	s.ran++
	if !onRunc.passed {
		note(fmt.Sprintf("%s does not pass on runc: %.600s", name, onRunc.output))
		return
	}
	s.onRunc++
	switch got, reason := onCSBX(), s.mayDiffer.of(name); {
	case got.passed:
		s.onCSBX++
	case reason != "":
		s.excepted++
		note(name, "differs, since", reason)
	default:
		t.Errorf("%s passes on runc, and not on csbx:\n%.6000s", name, got.output)
	}
}
