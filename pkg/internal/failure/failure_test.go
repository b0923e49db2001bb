package failure

import (
	"errors"
	"slices"
	"testing"
)

func TestOnlyTheCodeClassesAFailure(t *testing.T) {
	const warning = `{"level":"warning","msg":"slow"}` + "\n"
	for _, test := range []struct {
		log, want  string
		notRunning bool
	}{
		{`{"level":"error","msg":"other words","code":"not-running"}`, "other words", true},
		{`{"level":"error","msg":"hook: container not running"}`, "hook: container not running", false},
		{`{"level":"error","msg":"gone","code":"not-exist"}`, "gone", false},
		{"panic: oops\n\ngoroutine 1\n", "exit status 2: panic: oops", false},
		{"", "exit status 2: it gave no reason", false},
	} {
		log := ReadLog([]byte(warning + test.log))
		if err := log.Err(2); err.Error() != test.want || errors.Is(err, NotRunning) != test.notRunning {
			t.Errorf("%q: got %#v", test.log, err)
		}
		if err := log.Err(0); err != nil || !slices.Equal(log.Warnings, []string{"slow"}) {
			t.Errorf("%q after a success: got %v and %q", test.log, err, log.Warnings)
		}
	}
}
