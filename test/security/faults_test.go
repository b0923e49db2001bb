package security

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// victim is a process to kill, and the reason that the engine must then get.
type victim struct {
	name   string
	role   role
	reason string
}

var (
	theVMM        = victim{"VMM", vmm, `(QEMU|Firecracker) ended \(signal: killed\)`}
	theFileServer = victim{"file server", fileServer, `the file server died \(signal: killed\)`}
	theMonitor    = victim{name: "monitor", role: monitor}
	theCLI        = victim{name: "CLI"}
)

// trial is one container, of which one process is killed in one phase.
type trial struct {
	*testing.T
	b      *fixture.Bundle
	victim victim
}

func TestAKillInAnyPhase(t *testing.T) {
	all := []victim{theVMM, theFileServer, theMonitor, theCLI}
	for _, phase := range []struct {
		name           string
		run            func(trial)
		victims, quick []victim
	}{
		{"booting", trial.whileBooting, all, []victim{theVMM, theCLI}},
		{"connected", trial.whileConnected, all, []victim{theFileServer, theMonitor}},
		{"created", trial.whileCreated, all[:3], []victim{theVMM}},
		{"starting", trial.whileStarting, all, []victim{theCLI}},
		{"running", trial.whileRunning, all, all[:3]},
		{"paused", trial.whilePaused, all, nil},
		{"deleting", trial.whileDeleting, all, []victim{theCLI}},
	} {
		victims := phase.quick
		if fixture.Stress() {
			victims = phase.victims
		}
		for _, victim := range victims {
			t.Run(phase.name+"/"+victim.name, func(t *testing.T) {
				b := shell(t, "echo up; "+idle)
				b.Flags = append(b.Flags, "--allow-egress", "192.0.2.1")
				pinNetwork(t, b)
				expectClean := watchHost(t, b)
				phase.run(trial{t, b, victim})
				b.Must("delete", "--force", b.ID)
				expectClean()
			})
		}
	}
}

func (t trial) run() *background {
	t.b.Save()
	return inBackground(t.T, t.b, "run", "--keep", t.b.ID)
}

func (t trial) strike(cli *background) {
	var pid int
	if t.victim == theCLI {
		pid = cli.pid
	} else {
		pid = find(t.T, t.victim.role)
	}
	fixture.Check(t, unix.Kill(pid, unix.SIGKILL))
	fixture.Eventually(t, "the victim is dead", func() bool { return !alive(pid) })
}

// hold is a hook that keeps the runtime waiting.
type hold string

func (t trial) newHold() hold { return hold(filepath.Join(t.b.Dir, "hook")) }

func (h hold) hooks() []specs.Hook {
	const script = `exec >/dev/null 2>&1; echo $$ >"$0"; while [ -e "$0" ]; do sleep 0.1; done`
	return []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", script, string(h)}, Env: os.Environ()}}
}

// strikeDuring kills the victim while the hook holds, and then lets the hook end.
func (t trial) strikeDuring(h hold, cli *background, settle func()) {
	cli.awaitText(t.T, string(h), "\n")
	hook, err := strconv.Atoi(strings.TrimSpace(fixture.ReadFile(t, string(h))))
	fixture.Check(t, err)
	t.strike(cli)
	settle()
	fixture.Check(t, os.Remove(string(h)))
	fixture.Eventually(t, "the hook has ended", func() bool { return !alive(hook) })
}

func (t trial) duringCreate(reason string, reach func(*background)) {
	h := t.newHold()
	t.b.Spec.Hooks = &specs.Hooks{CreateRuntime: h.hooks()}
	cli := t.run()
	reach(cli)
	// A monitor ends with any of its helpers, or without a creator that has committed.
	t.strikeDuring(h, cli, func() {
		fixture.Eventually(t, "the sandbox has ended by itself", func() bool { return lookFor(monitor) == 0 })
	})
	if result := cli.wait(); t.victim != theCLI {
		// The monitor shares this stderr, and may have had its say first.
		result.Stderr = result.Stderr[max(0, strings.Index(result.Stderr, "csbx-runtime:")):]
		expectFailure(t.T, result, "^csbx-runtime: "+reason)
	}
}

func (t trial) whileBooting() {
	t.b.Flags = append(t.b.Flags, "--warm-start=false")
	t.duringCreate(".*(ended|died|lost|file server|did not answer)", func(cli *background) {
		cli.await(t.T, "the VMM's start", func() bool { return lookFor(vmm) != 0 })
	})
}

func (t trial) whileConnected() {
	log := debug(t.b)
	t.duringCreate(".*(lost|died)", func(cli *background) { cli.awaitText(t.T, log, "phase: guest connected") })
}

// expectLost checks how a container's stand-in ended, and what the report says.
func (t trial) expectLost(result fixture.Result) {
	t.Helper()
	switch t.victim {
	case theCLI:
		// The container outlives the command that started it, as under runc.
		if status := t.b.State().Status; status == specs.StateStopped {
			t.Errorf("the container is %s", status)
		}
		return
	case theMonitor:
		if result.Status != statusKilled {
			t.Errorf("got %v", result)
		}
	default:
		expectFailure(t.T, result, t.victim.reason)
	}
	if status, report := t.b.State().Status, t.b.Call("report", t.b.ID); status != specs.StateStopped || !strings.Contains(report.Stdout, "lost") {
		t.Errorf("the container is %s, and its report is %v", status, report)
	}
}

func (t trial) whileCreated() {
	container := t.b.Create()
	t.strike(nil)
	t.expectLost(container.Wait())
	expectFailure(t.T, t.b.Call("start", t.b.ID), "stopped")
}

func (t trial) whileStarting() {
	h := t.newHold()
	t.b.Spec.Hooks = &specs.Hooks{Poststart: h.hooks()}
	cli := t.run()
	t.strikeDuring(h, cli, func() {})
	t.expectLost(cli.wait())
}

func (t trial) started() *background {
	cli := t.run()
	cli.awaitText(t.T, cli.stdout, "up")
	cli.await(t.T, "the running state", func() bool { return t.b.State().Status == specs.StateRunning })
	return cli
}

func (t trial) whileRunning() {
	volume := t.b.Volume("/volume")
	cli := t.started()
	// The file stays open, so only the fsync can have brought it to the host.
	writer := t.b.Detach("exec", "--detach", t.b.ID, "sh", "-ec",
		"exec 3>/volume/file; echo kept >&3; dd if=/dev/null of=/volume/file conv=notrunc,fsync 2>/dev/null; echo synced; "+idle)
	writer.AwaitOutput("synced")
	if held := holdings(t.T, t.b); !slices.ContainsFunc(held, func(one string) bool { return strings.HasPrefix(one, "rules") }) {
		t.Errorf("a running sandbox has no rules to leave behind: %q", held)
	}
	t.strike(cli)
	t.expectLost(cli.wait())
	if t.victim != theCLI {
		expectFailure(t.T, writer.Wait(), "the sandbox was lost")
	}
	fixture.Expect(t, "the synced file", fixture.ReadFile(t, filepath.Join(volume, "file")), "kept\n")
}

func (t trial) whilePaused() {
	cli := t.started()
	t.b.Must("pause", t.b.ID)
	t.strike(cli)
	t.expectLost(cli.wait())
}

func (t trial) whileDeleting() {
	container := t.b.Start()
	// A stopped VMM keeps delete waiting for the guest.
	stopped := find(t.T, vmm)
	pidfd, err := unix.PidfdOpen(stopped, 0)
	fixture.Check(t, err)
	defer unix.Close(pidfd)
	fixture.Check(t, unix.PidfdSendSignal(pidfd, unix.SIGSTOP, nil, 0))
	cli := inBackground(t.T, t.b, "delete", "--force", t.b.ID)
	cli.await(t.T, "the guest", func() bool {
		links, _ := filepath.Glob(proc(cli.pid, "fd/*"))
		return slices.ContainsFunc(links, func(link string) bool {
			target, _ := os.Readlink(link)
			return strings.HasPrefix(target, "socket:")
		})
	})
	t.strike(cli)
	_ = unix.PidfdSendSignal(pidfd, unix.SIGCONT, nil, 0) // It may be dead.
	if result := cli.wait(); t.victim != theCLI && result.Status != 0 {
		t.Errorf("delete: %v", result)
	}
	t.b.Must("delete", "--force", t.b.ID)
	if result := container.Wait(); result.Status == 0 {
		t.Errorf("got %v", result)
	}
}

func TestAGuestPanicIsAFailure(t *testing.T) {
	b := shell(t, "test -e /proc/sysrq-trigger || exit 77; echo c >/proc/sysrq-trigger")
	b.Spec.Linux.ReadonlyPaths = nil
	expectClean := watchHost(t, b)
	result := b.Run()
	if result.Status == 77 {
		t.Skip("this guest kernel has no sysrq to panic it with")
	}
	expectFailure(t, result, "the sandbox was lost: .*Kernel panic")
	expectClean()
}
