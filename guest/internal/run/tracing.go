package run

import (
	"os"
	"sync"

	"github.com/sirupsen/logrus"
)

// tracingScope counts the runs that need Yama to keep each process out of the
// memory of all but its descendants. Through /proc/PID/mem, a program could
// otherwise carry on in a process of its user that is outside its run. These are the
// limited execs, which Landlock would cost their setuid programs and their mounts.
type tracingScope struct {
	mu   sync.Mutex
	runs int
	// usual is the setting while there are none.
	usual byte
	err   error
}

const tracingSetting = "/proc/sys/kernel/yama/ptrace_scope"

// tracing is for the whole kernel.
var tracing tracingScope

// restrict fails on a kernel without Yama. It is undone by release either way.
func (t *tracingScope) restrict() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.runs++; t.runs == 1 {
		var setting []byte
		if setting, t.err = os.ReadFile(tracingSetting); t.err == nil {
			t.usual = setting[0]
			t.err = os.WriteFile(tracingSetting, []byte{max(t.usual, '1')}, 0)
		}
	}
	return t.err
}

func (t *tracingScope) release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.runs--; t.runs == 0 && t.err == nil {
		if err := os.WriteFile(tracingSetting, []byte{t.usual}, 0); err != nil {
			logrus.Warnf("let debuggers attach again: %v", err)
		}
	}
}
