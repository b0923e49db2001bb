package fileserver

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/test/unit"
)

const (
	scratchEnv   = "CSBX_FILESERVER_TEST_DIR"
	testDeadline = time.Minute
	// raceOptions make a race end the process that has it, which fails the test.
	raceOptions = "GORACE=halt_on_error=1 atexit_sleep_ms=0"
)

var (
	stress = os.Getenv("CSBX_STRESS") == "1"
	// sandboxUser shares its limits on inotify with no other run of the tests.
	sandboxUser = 1<<30 + os.Getpid()
)

// rounds returns how often to try what a fault would pass by chance.
func rounds(usual int) int {
	if stress {
		return 20 * usual
	}
	return usual
}

// TestMain is also the file server, and moves the tests to a mount namespace of
// their own.
func TestMain(m *testing.M) {
	hostLimits = func() (passthrough.Limits, error) {
		limits, err := passthrough.HostLimits()
		return limits, errors.Join(err, json.Unmarshal([]byte(os.Args[1]), &limits))
	}
	policy := helper.FileServer
	policy.Env = append(policy.Env, raceOptions)
	program = helper.Register(policy, run)
	helper.Dispatch()
	switch {
	case os.Getuid() != 0:
	case os.Getenv(scratchEnv) == "":
		os.Exit(runInNamespace())
	default:
		// What the guests mount in here shows in this namespace too.
		dir := os.Getenv(scratchEnv)
		if err := errors.Join(unix.Mount(dir, dir, "", unix.MS_BIND, ""), unix.Mount("", dir, "", unix.MS_SHARED, "")); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}

func runInNamespace() int {
	dir, err := os.MkdirTemp("", "csbx-files")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), scratchEnv+"="+dir)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if err := errors.Join(os.Chmod(dir, 0o755), cmd.Run()); err != nil {
		log.Print(err)
		return 1
	}
	return 0
}

// buildGuest gives the programs the race detector if the tests have it.
var buildGuest = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(os.Getenv(scratchEnv), "bin") + "/"
	info, _ := debug.ReadBuildInfo()
	race := fmt.Sprint("-race=", slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}))
	out, err := exec.Command("go", "build", race, "-o", dir, "../../../guest/relay", "../../../guest/internal/share/testdata/agent").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, out)
	}
	// The relay gets none of the agent's environment.
	return dir, os.WriteFile(dir+"run-relay", fmt.Appendf(nil, "#!/bin/sh\nexec env '%s' %srelay", raceOptions, dir), 0o755)
})

var check = unit.Check

// must stops the test on an error: must(f())(t).
func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return v
	}
}

func wantErr(t testing.TB, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantText(t testing.TB, got error, want string) {
	t.Helper()
	if got == nil || !strings.Contains(got.Error(), want) {
		t.Errorf("got %v, want an error with %q", got, want)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

// eventually waits for something that raises no event of its own.
func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testDeadline); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func put(t testing.TB, path, text string) {
	t.Helper()
	check(t, os.WriteFile(path, []byte(text), 0o644))
}

func get(t testing.TB, path string) string {
	t.Helper()
	return string(must(os.ReadFile(path))(t))
}

func stat(t testing.TB, path string) (st unix.Stat_t) {
	t.Helper()
	check(t, unix.Lstat(path, &st))
	return st
}

func open(t testing.TB, path string, flags int) *os.File {
	t.Helper()
	f := must(os.OpenFile(path, flags, 0o644))(t)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// folder makes a folder that any user can reach. It goes when all tests end.
func folder(t testing.TB) string {
	t.Helper()
	if os.Getuid() != 0 {
		t.Skip("namespaces and mounts need root")
	}
	dir := must(os.MkdirTemp(os.Getenv(scratchEnv), ""))(t)
	check(t, os.Chmod(dir, 0o755))
	return dir
}

func mountAt(t testing.TB, dir, fstype, options string) string {
	t.Helper()
	check(t, errors.Join(os.MkdirAll(dir, 0o755), unix.Mount(fstype, dir, fstype, 0, options)))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func tmpfs(t testing.TB) string { return mountAt(t, folder(t), "tmpfs", "mode=755") }

// overlayOn mounts an overlay as an engine would.
func overlayOn(t testing.TB, lower string) string {
	return mountAt(t, folder(t), "overlay", fmt.Sprintf("index=off,lowerdir=%s,upperdir=%s,workdir=%s", lower, folder(t), folder(t)))
}

// host is a confined file server and a client of it.
type host struct {
	t      testing.TB
	server *Server
	client *Client
	// stream is the guest's end.
	stream *os.File
}

// startHost starts a server. limits is JSON that overrides passthrough.Limits.
func startHost(t testing.TB, limits string) *host {
	t.Helper()
	h := startDetachedHost(t, limits)
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0))(t)
	ours := os.NewFile(uintptr(pair[0]), "host")
	check(t, errors.Join(h.server.Attach(ours), ours.Close()))
	h.stream = os.NewFile(uintptr(pair[1]), "guest")
	return h
}

// startDetachedHost starts a server that has no guest yet.
func startDetachedHost(t testing.TB, limits string) *host {
	t.Helper()
	address := &net.UnixAddr{Net: "unix", Name: filepath.Join(folder(t), "s")}
	listener := must(net.ListenUnix("unix", address))(t)
	control := must(listener.File())(t)
	server := must(Launch(helper.Options{Args: []string{"{" + limits + "}"}}, control, sandboxUser))(t)
	client := NewClient(must(net.DialUnix("unix", nil, address))(t))
	check(t, errors.Join(control.Close(), listener.Close()))

	h := &host{t: t, server: server, client: client}
	t.Cleanup(func() {
		_, _ = client.Close(), h.stream.Close()
		if h.server != nil {
			check(t, h.server.Wait())
		}
	})
	return h
}

func (h *host) add(e Export) Shared {
	h.t.Helper()
	if e.Owner == "" {
		e.Owner = "container"
	}
	return must(h.client.Add(h.t.Context(), e))(h.t)
}

// proc returns a path in the server's folder of /proc.
func (h *host) proc(name string) string {
	return fmt.Sprintf("/proc/%d/%s", h.server.process.PID(), name)
}

func (h *host) whileStopped(f func()) { whileStopped(h.t, h.server.process.PID(), f) }

// whileStopped runs f while no thread of a process can.
func whileStopped(t testing.TB, pid int, f func()) {
	t.Helper()
	check(t, unix.Kill(pid, unix.SIGSTOP))
	defer func() { check(t, unix.Kill(pid, unix.SIGCONT)) }()
	// Its parent hears of it only when the last thread has stopped.
	var info unix.Siginfo
	check(t, unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED, nil))
	f()
}

// sandbox is a host with the real relay and this machine's kernel as its guest.
type sandbox struct {
	*host
	agent    int
	commands io.Writer
	answers  *bufio.Scanner
}

func startSandbox(t testing.TB, limits string) *sandbox {
	t.Helper()
	return startHost(t, limits).startGuest()
}

func (h *host) startGuest() *sandbox {
	t := h.t
	t.Helper()
	if _, err := os.Stat("/dev/fuse"); err != nil {
		t.Skipf("this kernel cannot play the guest: %v", err)
	}
	bin := must(buildGuest())(t)
	cmd := exec.Command(bin+"agent", bin+"run-relay")
	var stderr strings.Builder
	cmd.Env, cmd.Stderr, cmd.ExtraFiles = []string{raceOptions}, &stderr, []*os.File{h.stream}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
	stdin, stdout := must(cmd.StdinPipe())(t), must(cmd.StdoutPipe())(t)
	check(t, cmd.Start())
	check(t, h.stream.Close())
	t.Cleanup(func() {
		if err := errors.Join(stdin.Close(), cmd.Wait()); err != nil || strings.Contains(stderr.String(), "DATA RACE") {
			t.Errorf("the guest ended with %v: %s", err, &stderr)
		}
	})
	return &sandbox{host: h, agent: cmd.Process.Pid, commands: stdin, answers: bufio.NewScanner(stdout)}
}

// ask gives the stand-in agent a command.
func (s *sandbox) ask(args ...string) error {
	if _, err := fmt.Fprintln(s.commands, strings.Join(args, "\t")); err != nil {
		return err
	}
	if !s.answers.Scan() || s.answers.Text() != "ok" {
		return fmt.Errorf("%s: %s", args[0], s.answers.Text())
	}
	return nil
}

func (s *sandbox) sync() {
	s.t.Helper()
	check(s.t, s.ask("sync"))
}

// share exports e and returns where the guest sees it.
func (s *sandbox) share(e Export) string {
	s.t.Helper()
	return s.mount(s.add(e))
}

func (s *sandbox) mount(m Shared) string {
	s.t.Helper()
	target := folder(s.t)
	if m.Type != unix.S_IFDIR {
		target += "/file"
		put(s.t, target, "")
	}
	check(s.t, s.ask("mount", string(must(json.Marshal(m))(s.t)), target))
	s.t.Cleanup(func() { _ = unix.Unmount(target, unix.MNT_DETACH) })
	return target
}

// overlay exports a folder as a profile's root, and returns the guest's overlay on it.
func (s *sandbox) overlay(source string) string {
	s.t.Helper()
	m := s.add(Export{Source: source, Root: true, ReadOnly: true})
	target := overlayOn(s.t, s.mount(m))
	check(s.t, s.ask("overlay", fmt.Sprint(m.ID), target))
	return target
}

// shared returns a new host folder and the guest's view of it.
func shared(t testing.TB) (s *sandbox, hostDir, guestDir string) {
	s, hostDir = startSandbox(t, ""), folder(t)
	return s, hostDir, s.share(Export{Source: hostDir})
}

// eachKind runs f on a bind mount and on a root, which is an overlay.
func eachKind(t *testing.T, limits string, f func(t *testing.T, s *sandbox, hostDir, guestDir string)) {
	for _, kind := range []string{"bind", "root"} {
		t.Run(kind, func(t *testing.T) {
			e := Export{Source: folder(t), Root: kind == "root"}
			if e.Root {
				e.Source = overlayOn(t, e.Source)
			}
			s := startSandbox(t, limits)
			f(t, s, e.Source, s.share(e))
		})
	}
}
