package engines

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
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

var csbxProcess = regexp.MustCompile(`(?m)^(csbx-|\S*(csbx-runtime|shim-csbx|qemu-system|firecracker)).*`)

// processes lists the command lines of the host's processes.
func (s *session) processes() string {
	return s.host.Must(s.t, "ps", "-e", "-ww", "-o", "args=")
}

// try runs the client with the words, split at spaces, and then the arguments as they are.
func (s *session) try(words string, args ...string) fixture.Result {
	s.t.Helper()
	return s.feed("", words, args...)
}

func (s *session) feed(input, words string, args ...string) fixture.Result {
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

func (s *session) check(err error) {
	s.t.Helper()
	fixture.Check(s.t, err)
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
