// Package daemon runs real container engines for tests.
//
// Each lives in a Host: a set of namespaces with its own processes, network,
// cgroup tree, /etc, /run and /var/lib. Engines therefore keep their default
// paths, nothing they do reaches the machine, and nothing outlives the test.
package daemon

import (
	"bufio"
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

//go:embed host.sh
var hostScript string

// Host is a set of namespaces in which commands run as root.
type Host struct {
	// Dir is a scratch folder that has the same path inside and outside.
	Dir string
	// Env is the environment of commands, and so of daemons and their shims.
	Env []string

	pid     int       // Of the namespaces' first process, as the test sees it.
	input   io.Writer // Of the same process.
	cgroups cgroupTree
}

// Patience is how long to wait for something that should take seconds.
func Patience() time.Duration {
	if fixture.InLab() {
		return 20 * time.Minute
	}
	return 3 * time.Minute
}

// Bin returns the path of one of csbx's built programs.
func Bin(t testing.TB, name string) string {
	return existing(t, "CSBX_TEST_BIN", name)
}

// Cached returns the path of something that make has put in the test cache.
func Cached(t testing.TB, name string) string {
	return existing(t, "CSBX_TEST_CACHE", name)
}

func existing(t testing.TB, variable, name string) string {
	t.Helper()
	dir := os.Getenv(variable)
	if dir == "" {
		t.Skipf("%s is not set: run this test through make", variable)
	}
	path := filepath.Join(dir, name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: run this test through make", err)
	}
	return path
}

// NewHost makes a host whose PATH has csbx and the named folders of the cache's
// engines/, such as "sid" or "nerdctl". It is removed when the test ends.
func NewHost(t testing.TB, engines ...string) *Host {
	t.Helper()
	path := []string{filepath.Dir(Bin(t, "csbx-runtime"))}
	for _, name := range engines {
		root := Cached(t, filepath.Join("engines", name))
		path = append(path, root+"/usr/bin", root+"/usr/sbin")
	}
	if os.Geteuid() != 0 {
		t.Fatal("engines need root: run this test through make")
	}

	dir := fixture.PublicDir(t, "csbx-host-", 0o755)
	path = append(path, "/run/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
	h := &Host{Dir: dir, Env: []string{"HOME=" + dir, "PATH=" + strings.Join(path, ":")}}
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "CSBX_") {
			h.Env = append(h.Env, variable)
		}
	}
	var err error
	h.cgroups, err = newCgroupTree(filepath.Base(dir))
	t.Cleanup(func() { fixture.Check(t, h.cgroups.remove()) })
	fixture.Check(t, err)
	h.start(t)
	return h
}

// start runs the first process, which holds the namespaces for as long as its
// input is open. So they go away even if the test is killed.
func (h *Host) start(t testing.TB) {
	t.Helper()
	cmd := h.inCgroups(context.Background(), h.cgroups.roots,
		"unshare", "--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--mount-proc",
		"bash", "-c", hostScript, "host", h.Dir)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe()
	fixture.Check(t, err)
	h.input = stdin
	stdout, err := cmd.StdoutPipe()
	fixture.Check(t, err)
	fixture.Check(t, cmd.Start())
	t.Cleanup(func() {
		h.cgroups.thaw()
		_ = stdin.Close()
		_ = cmd.Wait() // A failure to start has been reported.
	})
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		err := cmd.Wait()
		t.Fatalf("set up the namespaces: %v: %s", err, &stderr)
	}
	h.pid, err = strconv.Atoi(strings.TrimSpace(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/task/%[1]d/children", cmd.Process.Pid))))
	fixture.Check(t, err)
	fixture.Check(t, h.cgroups.delegate(cmd.Process.Pid, h.pid))
}

func (h *Host) inCgroups(ctx context.Context, cgroups []string, args ...string) *exec.Cmd {
	const join = `while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit 125; shift; done; shift; exec "$@"`
	cmd := exec.CommandContext(ctx, "/bin/sh", slices.Concat([]string{"-c", join, "sh"}, cgroups, []string{"--"}, args)...)
	cmd.Env = slices.Clone(h.Env)
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// Command returns a command that runs in the host, with Dir as its working folder.
func (h *Host) Command(ctx context.Context, args ...string) *exec.Cmd {
	enter := []string{
		"nsenter", "--target", strconv.Itoa(h.pid), "--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid",
		"env", "--chdir", h.Dir,
	}
	return h.inCgroups(ctx, h.cgroups.leaves, append(enter, args...)...)
}

// Run runs a command to its end, with the given input. It fails the test only
// if the command hangs.
func (h *Host) Run(t testing.TB, input string, args ...string) fixture.Result {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience())
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := h.Command(ctx, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	err := cmd.Run()
	if exit := new(exec.ExitError); ctx.Err() != nil || err != nil && !errors.As(err, &exit) {
		t.Fatalf("%q: %v\nstdout: %.2000s\nstderr: %.2000s", args, errors.Join(ctx.Err(), err), &stdout, &stderr)
	}
	return fixture.Result{Stdout: stdout.String(), Stderr: stderr.String(), Status: cmd.ProcessState.ExitCode()}
}

// Must runs a command that has to succeed, and returns its trimmed output.
func (h *Host) Must(t testing.TB, args ...string) string {
	t.Helper()
	result := h.Run(t, "", args...)
	if result.Status != 0 {
		t.Fatalf("%q: %v", args, result)
	}
	return strings.TrimSpace(result.Stdout)
}

// Path returns a path by which the test reaches a file of the host.
func (h *Host) Path(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", h.pid, path)
}

// WriteFile writes a file of the host, and makes the folders above it.
func (h *Host) WriteFile(t testing.TB, path, content string) {
	t.Helper()
	fixture.WriteFile(t, h.Path(path), content, 0o644)
}

// Eventually polls until done reports true. It is for what engines offer no
// event for.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience()); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
