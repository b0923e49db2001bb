package engines

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/console"

	"github.com/csbx/csbx/test/internal/daemon"
)

// session is one case on one installation.
type session struct {
	*installation
	t *testing.T
	// dir is an empty folder of the host, which cases mount as /w.
	dir string
	// probe is the path of testdata/probe.c's program on the host.
	probe    string
	observed map[string]string
}

func newSession(t *testing.T, i *installation) *session {
	s := &session{installation: i, t: t, observed: map[string]string{}}
	var err error
	s.dir, err = os.MkdirTemp(i.host.Dir, "w")
	s.check(err)
	s.check(os.Chmod(s.dir, 0o755))
	t.Cleanup(func() {
		i.removeContainers(t)
		s.waitFor("csbx's processes after the case", "", func() string {
			return strings.Join(csbxProcess.FindAllString(s.processes(), -1), " ")
		})
	})
	return s
}

var csbxProcess = regexp.MustCompile(`(?m)^\S*(csbx-runtime|shim-csbx|qemu-system|firecracker|/proc/self/exe).*`)

// processes lists the command lines of the host's processes.
func (s *session) processes() string {
	return s.host.Must(s.t, "ps", "-e", "-ww", "-o", "args=")
}

// try runs the client with the words, split at spaces, and then the arguments as they are.
func (s *session) try(words string, args ...string) daemon.Result {
	s.t.Helper()
	return s.feed("", words, args...)
}

func (s *session) feed(input, words string, args ...string) daemon.Result {
	s.t.Helper()
	return s.host.Run(s.t, input, s.command(words, args...)...)
}

// must is try for a command that has to succeed. It returns the trimmed output.
func (s *session) must(words string, args ...string) string {
	s.t.Helper()
	return s.host.Must(s.t, s.command(words, args...)...)
}

// sh runs a script in the running container "main".
func (s *session) sh(script string) string {
	s.t.Helper()
	return s.must("exec main sh -ec", script)
}

// idle keeps a container running until it gets SIGTERM, and then exits with 7.
const idle = `trap "exit 7" TERM; echo ready; sleep 100000 & while :; do wait; done`

// startIdle starts the container "main" with the flags.
func (s *session) startIdle(flags string) {
	s.t.Helper()
	s.must("run -d --name main "+flags, busybox, "sh", "-c", idle)
}

func (s *session) inspect(name, template string) string {
	s.t.Helper()
	return s.must("inspect -f", template, name)
}

// same records something that csbx and runc must agree on.
func (s *session) same(label string, got any) {
	s.observed[label] = fmt.Sprint(got)
}

// want checks something whose right value is known.
func (s *session) want(label string, got, want any) {
	s.t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		s.t.Errorf("%s: got %s, want %s", label, excerpt(fmt.Sprint(got)), excerpt(fmt.Sprint(want)))
	}
}

// excerpt quotes text, or only its ends if it is long.
func excerpt(text string) string {
	if len(text) <= 2000 {
		return strconv.Quote(text)
	}
	return fmt.Sprintf("%q ... %q (%d bytes)", text[:60], text[len(text)-200:], len(text))
}

func (s *session) wantMatch(label, got, pattern string) {
	s.t.Helper()
	if !regexp.MustCompile(pattern).MatchString(got) {
		s.t.Errorf("%s: got %s, want a match for %q", label, excerpt(got), pattern)
	}
}

// waitFor polls until get returns want.
func (s *session) waitFor(label, want string, get func() string) {
	s.t.Helper()
	deadline := time.Now().Add(daemon.Patience() / 3)
	for got := get(); got != want; got = get() {
		if time.Now().After(deadline) {
			s.t.Fatalf("%s: still %s, want %q", label, excerpt(got), want)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// fact is a shell command whose output and errors a case observes.
type fact struct {
	script string
	// want is the right output. If it is empty, runc's is.
	want string
}

// factsScript returns a script that prints the facts, for checkFacts to read.
func factsScript(facts []fact) string {
	var script strings.Builder
	for _, f := range facts {
		fmt.Fprintf(&script, "{ %s; } 2>&1; echo ---fact\n", f.script)
	}
	return script.String()
}

func (s *session) checkFacts(facts []fact, output string) {
	s.t.Helper()
	answers := strings.Split(output, "---fact")
	if len(answers) != len(facts)+1 {
		s.t.Fatalf("got %d answers to %d questions: %s", len(answers)-1, len(facts), output)
	}
	for i, f := range facts {
		if got := strings.TrimSpace(answers[i]); f.want == "" {
			s.same(f.script, got)
		} else {
			s.want(f.script, got, f.want)
		}
	}
}

// runFacts checks the facts in a new container with the flags.
func (s *session) runFacts(flags string, facts []fact) {
	s.t.Helper()
	s.checkFacts(facts, s.must("run --rm "+flags, busybox, "sh", "-c", factsScript(facts)))
}

// execFacts checks the facts in the running container "main".
func (s *session) execFacts(flags string, facts []fact) {
	s.t.Helper()
	s.checkFacts(facts, s.must("exec "+flags+" main sh -c", factsScript(facts)))
}

func (s *session) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *session) path(name string) string {
	return filepath.Join(s.dir, name)
}

func (s *session) write(name, content string) {
	s.t.Helper()
	s.check(os.WriteFile(s.path(name), []byte(content), 0o644))
}

// read returns the trimmed content of a file in dir, or why it cannot.
func (s *session) read(name string) string {
	content, err := os.ReadFile(s.path(name))
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(string(content))
}

// background is a client that keeps running while the case goes on.
type background struct {
	s   *session
	cmd *exec.Cmd
	// input is the client's stdin, and terminal its pty's master, if it has one.
	input    io.Writer
	terminal console.Console

	mu     sync.Mutex
	output bytes.Buffer
}

func (s *session) newBackground(words string, args ...string) *background {
	ctx, cancel := context.WithTimeout(context.Background(), 2*daemon.Patience())
	s.t.Cleanup(cancel)
	b := &background{s: s, cmd: s.host.Command(ctx, s.command(words, args...)...)}
	// The client is a child of the command, so the whole group has to go.
	b.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	b.cmd.Cancel = func() error { return syscall.Kill(-b.cmd.Process.Pid, syscall.SIGKILL) }
	return b
}

// spawn starts a client on pipes.
func (s *session) spawn(words string, args ...string) *background {
	s.t.Helper()
	b := s.newBackground(words, args...)
	b.cmd.Stdout, b.cmd.Stderr = b, b
	var err error
	b.input, err = b.cmd.StdinPipe()
	s.check(err)
	s.check(b.cmd.Start())
	return b
}

// spawnOnTerminal starts a client on a terminal of 50 rows and 190 columns.
func (s *session) spawnOnTerminal(words string, args ...string) *background {
	s.t.Helper()
	master, path, err := console.NewPty()
	s.check(err)
	s.t.Cleanup(func() { master.Close() })
	s.check(master.Resize(console.WinSize{Height: 50, Width: 190}))
	slave, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	s.check(err)
	defer slave.Close()

	b := s.newBackground(words, args...)
	b.input, b.terminal = master, master
	b.cmd.Stdin, b.cmd.Stdout, b.cmd.Stderr = slave, slave, slave
	b.cmd.SysProcAttr.Setctty = true
	s.check(b.cmd.Start())
	go io.Copy(b, master) //nolint:errcheck // A terminal's output ends with an error.
	return b
}

func (b *background) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.output.Write(p)
}

func (b *background) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.output.String()
}

// await waits until the output has the text.
func (b *background) await(text string) {
	b.s.t.Helper()
	b.s.waitFor("the output", text, func() string {
		if output := b.String(); !strings.Contains(output, text) {
			return output
		}
		return text
	})
}

func (b *background) send(text string) {
	b.s.t.Helper()
	_, err := io.WriteString(b.input, text)
	b.s.check(err)
}

// wait returns the client's exit code.
func (b *background) wait() int {
	_ = b.cmd.Wait() // The exit code says it all.
	return b.cmd.ProcessState.ExitCode()
}
