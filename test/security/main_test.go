// Package security tests the rules of docs/internals/threat-model.md: against a guest
// that misbehaves, on the live helpers, under faults and under load.
//
// The tests take every process below their own for their container's, so they
// run one at a time.
package security

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

// statusLost is the status of a process whose sandbox failed, and statusKilled
// that of one that got SIGKILL.
const statusLost, statusKilled = 255, 137

// shell makes a bundle for a script in a small VM.
func shell(t *testing.T, script string) *fixture.Bundle {
	t.Helper()
	b := fixture.Shell(t, script)
	b.Configure("max_cpus = 1\ndefault_memory = \"256m\"\n")
	return b
}

const idle = "exec sleep 86400"

// built returns the path of a program of this folder, which `make setup` builds.
func built(t *testing.T, name string) string {
	return filepath.Join(filepath.Dir(fixture.Runtime(t)), ".stage/test/security", name)
}

// doubled makes a bundle whose guest is played by the program in double/.
func doubled(t *testing.T, misdeed string) *fixture.Bundle {
	t.Helper()
	b := shell(t, idle)
	dir := fixture.PublicDir(t, "csbx-double-", 0o755) // The VMM's user must be able to reach it.
	fixture.OnHost(t, "install", "-m", "755", built(t, "double"), filepath.Join(dir, "qemu-system-x86_64"))
	b.Flags = append(b.Flags, "--vmm", "qemu", "--warm-start=false")
	b.Env = append(b.Env, "PATH="+dir+":"+os.Getenv("PATH"), "CSBX_KERNEL_ARGS=double="+strings.ReplaceAll(misdeed, " ", "_"))
	return b
}

// debug turns on the log of phases, and returns its path.
func debug(b *fixture.Bundle) string {
	log := filepath.Join(b.Dir, "log")
	b.Flags = append(b.Flags, "--debug", "--log", log)
	return log
}

// background is a call of the runtime that the test does not wait for at once.
type background struct {
	pid            int
	stdout, stderr string
	wait           func() fixture.Result
}

func inBackground(t *testing.T, b *fixture.Bundle, args ...string) *background {
	t.Helper()
	stdout, err := os.CreateTemp(b.Dir, "stdout")
	fixture.Check(t, err)
	defer stdout.Close()
	stderr, err := os.CreateTemp(b.Dir, "stderr")
	fixture.Check(t, err)
	defer stderr.Close()
	cmd := b.Command(args...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	fixture.Check(t, cmd.Start())
	call := &background{pid: cmd.Process.Pid, stdout: stdout.Name(), stderr: stderr.Name()}
	call.wait = sync.OnceValue(func() fixture.Result {
		call.await(t, "its end", func() bool { return !alive(call.pid) })
		_ = cmd.Wait() // The status says it all.
		return fixture.Result{Stdout: fixture.ReadFile(t, call.stdout), Stderr: fixture.ReadFile(t, call.stderr), Status: cmd.ProcessState.ExitCode()}
	})
	return call
}

// await waits for something that the call must bring about before it ends.
func (c *background) await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	fixture.Eventually(t, "the runtime reached "+what, func() bool {
		ended := !alive(c.pid)
		reached := holds()
		if ended && !reached {
			t.Fatalf("the runtime ended before %s: %s", what, fixture.ReadFile(t, c.stderr))
		}
		return reached
	})
}

func (c *background) awaitText(t *testing.T, path, text string) {
	t.Helper()
	c.await(t, fmt.Sprintf("%q", text), func() bool {
		content, _ := os.ReadFile(path) // It may not be there yet.
		return strings.Contains(string(content), text)
	})
}

// expectFailure checks for a status other than 0, and for a reason that is one
// line, of a sane length, with nothing in it that a terminal would obey.
func expectFailure(t *testing.T, got fixture.Result, reason string) {
	t.Helper()
	line := strings.TrimSuffix(got.Stderr, "\n")
	if got.Status == 0 || !regexp.MustCompile(reason).MatchString(line) || strings.ContainsAny(line, "\n\x1b") || len(line) > 10<<10 {
		t.Errorf("got %v\nwant a failure with one line that matches %q", got, reason)
	}
}
