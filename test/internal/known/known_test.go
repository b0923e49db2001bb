package known

import (
	"fmt"
	"strings"
	"testing"
)

// recorder keeps the failures of a suite.
type recorder struct {
	testing.TB
	failures string
	cleanup  func()
}

func (r *recorder) Errorf(format string, args ...any) { r.failures += fmt.Sprintf(format, args...) }
func (r *recorder) Fatalf(format string, args ...any) { r.Errorf(format, args...) }
func (r *recorder) Cleanup(f func())                  { r.cleanup = f }

var listed = List{"a reason": {"exact", "start*", "*end"}}

func TestASuiteFailsUnlessItsListIsExact(t *testing.T) {
	for _, c := range []struct {
		names          string
		onRunc, onCSBX bool
		failure        string
	}{
		{"other exactly", true, true, ""},
		{"other", true, false, "not on csbx"},
		{"exact started append", true, false, ""},
		{"exact", true, true, "now passes"},
		{"started", true, true, "now passes"},
		{"append", true, true, "now passes"},
		{"other", false, false, ""},
		{"exact", false, true, ""},
		{"exact other", false, false, "nothing was compared"},
	} {
		suite := &recorder{TB: t}
		score := NewScore(suite, listed)
		for name := range strings.FieldsSeq(c.names) {
			score.Compare(suite, name, Outcome{Passed: c.onRunc}, func() Outcome { return Outcome{Passed: c.onCSBX} })
		}
		if suite.cleanup(); (suite.failures == "") != (c.failure == "") || !strings.Contains(suite.failures, c.failure) {
			t.Errorf("%+v: got %q", c, suite.failures)
		}
	}
}

func TestAListMayNameOnlyWhatTheSuiteHas(t *testing.T) {
	suite := &recorder{TB: t}
	if listed.MustBeAmong(suite, []string{"exact", "started"}); suite.failures != `a list names "*end", and the suite has no such test` {
		t.Errorf("got %q", suite.failures)
	}
}
