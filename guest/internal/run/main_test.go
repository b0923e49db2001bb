package run

// These tests play the agent for real processes behind the real launcher. They run in
// namespaces of their own, with a root that has /.csbx and a cgroup tree. That tree has
// no controllers, so limits on memory and pids are left to test/profiles.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// rootVariable gives the test process that is in the namespaces a directory for its root.
const rootVariable = "CSBX_TEST_ROOT"

// noNamespaces says why the tests that need them are skipped.
var noNamespaces error

func TestMain(m *testing.M) {
	if root := os.Getenv(rootVariable); root != "" {
		if err := enterRoot(root); err != nil {
			log.Fatal(err)
		}
		os.Exit(m.Run())
	}
	trees, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	if len(trees) == 0 {
		noNamespaces = errors.New("no cgroup2 is mounted")
		os.Exit(m.Run())
	}
	dir := cgroup.Dir(trees[0].Mountpoint).Join(cgroup.Of(os.Getpid()).Name()).Join(fmt.Sprint("csbx-test-", os.Getpid()))
	if noNamespaces = dir.Make(); noNamespaces != nil {
		os.Exit(m.Run())
	}
	if err := errors.Join(runInNamespaces(dir), cgroups.RemovePath(string(dir))); err != nil {
		log.Fatal(err)
	}
}

func runInNamespaces(dir cgroup.Dir) error {
	root, err := os.MkdirTemp("", "root")
	if err != nil {
		return err
	}
	defer os.Remove(root)
	tests := exec.Command("/proc/self/exe", os.Args[1:]...)
	tests.Env, tests.Stdout, tests.Stderr = append(os.Environ(), rootVariable+"="+root), os.Stdout, os.Stderr
	tests.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC, Unshareflags: unix.CLONE_NEWNS}
	if err := startIn(dir, tests); err != nil {
		return err
	}
	return tests.Wait()
}

func startIn(dir cgroup.Dir, cmd *exec.Cmd) error {
	file, err := os.Open(string(dir))
	if err != nil {
		return err
	}
	defer file.Close()
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(file.Fd())
	return cmd.Start()
}

func enterRoot(root string) error {
	mount := func(source, target, fstype string, flags uintptr) error {
		return errors.Join(os.MkdirAll(root+target, 0o755), unix.Mount(source, root+target, fstype, flags, ""))
	}
	home, homeErr := os.Getwd()
	entries, err := os.ReadDir("/")
	if err := errors.Join(homeErr, err, mount("tmpfs", "", "tmpfs", 0)); err != nil {
		return err
	}
	for _, entry := range entries {
		name := "/" + entry.Name()
		if info, _ := os.Stat(name); info != nil && info.IsDir() && !slices.Contains([]string{"/proc", "/sys", protocol.ConfinementDir}, name) {
			err = errors.Join(err, mount(name, name, "", unix.MS_BIND|unix.MS_REC))
		}
	}
	if err := errors.Join(err,
		mount("proc", "/proc", "proc", 0), mount("cgroup2", string(cgroup.Root), "cgroup2", 0),
		// A plain file stands for Yama's setting.
		mount("tmpfs", "/proc/sys/kernel", "tmpfs", 0),
	); err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir(root+path.Dir(tracingSetting), 0o755), os.Chmod(root, 0o755), os.Chdir(root)); err != nil {
		return err
	}
	// After a chroot, Landlock's rules would also be sought above the root.
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir(home)); err != nil {
		return err
	}
	build := exec.Command("make", "-s", "-C", "../../launcher", "OUTPUT=/launcher")
	probe := exec.Command("gcc", "-pthread", "-o", "/probe", "testdata/probe.c")
	build.Stderr, probe.Stderr = os.Stderr, os.Stderr
	return errors.Join(build.Run(), probe.Run())
}

var check = unit.Check

// filter returns a seccomp program that answers some system calls in one way, and the rest in another.
func filter(rest, answer uint32, calls ...uint32) (program []byte) {
	add := func(i unix.SockFilter) { program, _ = binary.Append(program, binary.NativeEndian, i) }
	add(unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS})
	for _, call := range calls {
		add(unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1})
		add(unix.SockFilter{Code: unix.BPF_RET, K: answer})
	}
	add(unix.SockFilter{Code: unix.BPF_RET, K: rest})
	return program
}

// profile is c-build and c-run in outline.
func profile() *protocol.Confinement {
	const allow, fail = unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	return &protocol.Confinement{
		Init: protocol.Policy{Filter: filter(unix.SECCOMP_RET_KILL_PROCESS, allow,
			unix.SYS_CLOSE, unix.SYS_EXIT_GROUP, unix.SYS_KILL, unix.SYS_RESTART_SYSCALL, unix.SYS_RT_SIGTIMEDWAIT, unix.SYS_WAIT4)},
		Workload: protocol.Policy{
			Filter: filter(allow, fail, unix.SYS_LINKAT), MayFork: true,
			Rlimits: []protocol.Rlimit{{Resource: unix.RLIMIT_CPU, Soft: 600, Hard: 601}},
		},
		StepDown: protocol.Policy{
			Filter:  filter(allow, fail, unix.SYS_SOCKET),
			Rlimits: []protocol.Rlimit{{Resource: unix.RLIMIT_CPU, Soft: 30, Hard: 31}, {Resource: unix.RLIMIT_AS, Soft: 4 << 30, Hard: 4 << 30}},
		},
	}
}

// testContainer is one that has been created, and not started.
type testContainer struct {
	*Group
	t      *testing.T
	init   *exec.Cmd
	start  io.Closer
	output strings.Builder
	// unconfined starts execs as in a container with no profile.
	unconfined bool

	mu sync.Mutex
	// events has each as its run's number, its kind and its detail.
	events  []string
	results []protocol.RunResult
}

// create makes a container for a script, in which $r is /.csbx/run. The line of a run is
// the kinds of its events, and its report is "status N".
func create(t *testing.T, confinement *protocol.Confinement, script string) *testContainer {
	if noNamespaces != nil {
		t.Skipf("this needs root and a cgroup of version 2: %v", noNamespaces)
	}
	const signalScoping = 6
	if abi, _, _ := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION); int(abi) < signalScoping {
		t.Skip("this needs a kernel with the Landlock of Linux 6.12")
	}
	// This makes go test run the tests again when the launcher changes.
	sources, _ := filepath.Glob("../../launcher/*")
	for _, source := range append(sources, "testdata/probe.c") {
		_, _ = os.Stat(source)
	}
	const dir, scratch = protocol.ConfinementDir, "/disk/scratch"
	spec, home := &specs.Spec{Root: &specs.Root{Path: "/"}}, cgroup.Root.Join("container")
	check(t, errors.Join(os.Mkdir(dir, 0o755), os.MkdirAll(path.Dir(scratch), 0o755), home.Make(), os.WriteFile(tracingSetting, []byte("0"), 0o644)))
	check(t, launcher.Prepare("/launcher", dir, confinement, spec))
	server, err := Listen(dir, scratch, confinement, spec)
	check(t, errors.Join(err, unix.Mount(scratch, launcher.Scratch, "", unix.MS_BIND, "")))

	c := &testContainer{t: t, init: exec.Command(launcher.Init, "sh", "-c", "read start; "+script)}
	c.init.Env, c.init.Dir = []string{"PATH=/usr/bin:/bin", "r=" + launcher.Run}, t.TempDir()
	c.init.Stdout, c.init.Stderr, c.init.SysProcAttr = &c.output, &c.output, &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS}
	c.start, err = c.init.StdinPipe()
	check(t, errors.Join(err, startIn(home, c.init)))
	c.Group, err = NewGroup(Container{
		Target: events.Target{Cgroup: home, InitPID: c.init.Process.Pid, Emit: c.emit}, Confinement: confinement, Watcher: events.New(), Record: c.record,
	})
	check(t, err)
	go server.Serve(c.Group)
	t.Cleanup(func() {
		check(t, home.Kill())
		home.AwaitEmpty()
		check(t, errors.Join(unix.Unmount(launcher.Scratch, 0), server.Close(), os.RemoveAll(dir), cgroups.RemovePath(string(home))))
	})
	return c
}

func (c *testContainer) emit(event protocol.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events = append(c.events, strings.TrimSpace(fmt.Sprint(event.Run, " ", event.Kind, " ", event.Detail)))
}

func (c *testContainer) record(result protocol.RunResult) protocol.RunReceipt {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.results = append(c.results, result)
	receipt := protocol.RunReceipt{Report: fmt.Sprintln("status", result.Exit.Status)}
	for _, event := range result.Events {
		receipt.Line += string(event.Kind)
	}
	return receipt
}

// run starts the container, and returns its exit once it and its runs are over.
func (c *testContainer) run() protocol.Exit {
	c.Start()
	check(c.t, c.start.Close())
	exit := c.End(wait(c.init))
	c.Wait()
	return exit
}

func wait(cmd *exec.Cmd) protocol.Exit {
	_ = cmd.Wait() // The status tells.
	return proc.ExitOf(unix.WaitStatus(cmd.ProcessState.Sys().(syscall.WaitStatus)))
}

// exec runs a script as an exec, and returns its result and its output.
func (c *testContainer) exec(request Request, script string) (protocol.RunResult, string) {
	return c.execArgs(request, "sh", "-c", script)
}

func (c *testContainer) execArgs(request Request, args ...string) (protocol.RunResult, string) {
	var err error
	process := &specs.Process{Args: args}
	switch request.Exec = true; {
	case c.unconfined:
		request.Gate, err = launcher.NewUnconfinedGate("/launcher", process)
	case !request.Bare:
		request.Gate, err = launcher.NewGate()
		fallthrough
	default:
		launcher.Wrap(process, false)
	}
	check(c.t, err)
	r, err := c.Begin(request)
	check(c.t, err)
	output, input, err := os.Pipe()
	check(c.t, err)
	defer output.Close()
	cmd := &exec.Cmd{
		Path: process.Args[0], Args: process.Args, Env: c.init.Env, Dir: c.init.Dir,
		Stdout: input, ExtraFiles: request.Gate.Files(), SysProcAttr: &syscall.SysProcAttr{},
	}
	check(c.t, errors.Join(startIn(c.container.Cgroup.Join(c.Home()), cmd), input.Close()))
	r.Start(cmd.Process.Pid)
	var text strings.Builder
	var copying sync.WaitGroup
	copying.Go(func() { _, _ = io.Copy(r.LimitOutput(&text), output) })
	exit := wait(cmd)
	r.End(exit)
	copying.Wait()
	result, _ := r.Conclude(exit.Status)
	return result, text.String()
}
