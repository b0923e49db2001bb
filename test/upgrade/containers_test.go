package upgrade

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runc/types"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	// service answers USR1 on its stdout, and ends with 7 at TERM.
	service = `trap 'echo signalled' USR1; trap 'exit 7' TERM; echo kept >/tmp/mark; echo ready; while :; do sleep 0.2; done`
	bootID  = "cat /proc/sys/kernel/random/boot_id"
)

// running is a container whose program is [service], with a folder at /w.
type running struct {
	*fixture.Bundle
	standIn *fixture.Detached
	volume  string
}

func startService(b *fixture.Bundle) running {
	b.Spec.Process.Args = []string{"sh", "-c", service}
	b.WithMemory(96)
	r := running{Bundle: b, volume: b.Volume("/w")}
	r.standIn = b.Start()
	r.standIn.AwaitOutput("ready")
	return r
}

// report holds the fields of a report that the tests look at.
type report struct {
	ID, Profile, Outcome, Cause string
	ExitStatus                  int
}

func reportOf(t *testing.T, b *fixture.Bundle) report {
	t.Helper()
	return fixture.Decode[report](t, b.In(t).Must("report", b.ID))
}

func TestRunningContainers(t *testing.T) {
	csbx := installRelease(t)
	stateRoot := t.TempDir()
	bundle := func(t *testing.T, script string) *fixture.Bundle {
		b := fixture.Shell(t, script)
		b.Program, b.StateRoot = csbx.runtime(), stateRoot
		return b
	}

	plain := startService(bundle(t, ""))

	profiled := bundle(t, "")
	profiled.Spec.Annotations = map[string]string{"io.csbx.profile": "c-build"}
	confined := startService(profiled)

	pod := bundle(t, "exec sleep 86400").AsPod(256)
	pause := pod.Start()
	inPod := func(t *testing.T, script string) *fixture.Bundle { return bundle(t, script).InPod(pod, "ipc", "uts") }
	member := startService(inPod(t, ""))

	created := inPod(t, "echo started; exit 4")
	waiting := created.Create()

	finished := bundle(t, "exit 3")
	fixture.Expect(t, "the status under the release", finished.Run().Status, 3)
	oldReport, oldList := finished.Must("report", finished.ID), plain.Must("list", "--format", "json")

	csbx.upgrade(t)

	t.Run("list", func(t *testing.T) {
		fixture.Expect(t, "the number of containers", len(fixture.Decode[[]any](t, oldList)), 5)
		expectAllOf(t, "list", oldList, plain.In(t).Must("list", "--format", "json"))
	})
	t.Run("the release's report", func(t *testing.T) {
		expectAllOf(t, "report", oldReport, finished.In(t).Must("report", finished.ID))
	})
	t.Run("plain", func(t *testing.T) { operate(t, plain) })
	t.Run("member of a pod", func(t *testing.T) { operate(t, member) })
	t.Run("under a profile", func(t *testing.T) {
		operate(t, confined)
		b := confined.In(t)
		fixture.Expect(t, "the status of an exec that makes a denied call", b.Exec("exec mount -t tmpfs none /tmp").Status, 128+int(unix.SIGSYS))
		if report := b.Must("report", b.ID); !strings.Contains(report, `"denied-syscall"`) {
			t.Errorf("the report lacks the denied call: %s", report)
		}
		b.Must("update", "--allow-egress", "", b.ID)
	})
	t.Run("start what the release created", func(t *testing.T) {
		created.In(t).Must("start", created.ID)
		fixture.Expect(t, "the result", waiting.Wait(), fixture.Result{Stdout: "started\n", Status: 4})
		created.In(t).Must("delete", created.ID)
	})
	t.Run("a new member", func(t *testing.T) {
		b := inPod(t, bootID+"; echo new >/w/file; exit 5")
		volume := b.Volume("/w")
		fixture.Expect(t, "the result", b.Run(), fixture.Result{Stdout: member.In(t).Output(bootID), Status: 5})
		fixture.Expect(t, "its file", fixture.ReadFile(t, volume+"/file"), "new\n")
	})
	t.Run("a new sidecar", func(t *testing.T) {
		b := bundle(t, bootID).Beside(plain.Bundle, "net")
		fixture.Expect(t, "the result", b.Run(), fixture.Result{Stdout: plain.In(t).Output(bootID)})
	})
	t.Run("a new sandbox beside the release's templates", func(t *testing.T) {
		fixture.Expect(t, "the result", bundle(t, "echo hello").Run(), fixture.Result{Stdout: "hello\n"})
	})

	t.Run("stop and delete", func(t *testing.T) {
		for profile, services := range map[string][]running{"": {plain, member}, "c-build": {confined}} {
			for _, r := range services {
				b := r.In(t)
				b.Must("kill", b.ID, "TERM")
				fixture.Expect(t, "the status", r.standIn.Wait().Status, 7)
				fixture.Expect(t, "the state", b.State().Status, specs.StateStopped)
				b.Must("delete", b.ID)
				fixture.Expect(t, "the report", reportOf(t, b), report{ID: b.ID, Profile: profile, Outcome: "exited", ExitStatus: 7})
			}
		}
		b := pod.In(t)
		hostPIDs := b.HostPIDs()
		b.Must("delete", "--force", b.ID)
		fixture.Expect(t, "the pod's status", pause.Wait().Status, 137)
		fixture.Expect(t, "the pod's report", reportOf(t, b), report{ID: b.ID, Outcome: "exited", ExitStatus: 137})
		fixture.Eventually(t, "the pod's processes are gone", func() bool {
			return !slices.ContainsFunc(hostPIDs, func(pid int) bool { return unix.Kill(pid, 0) == nil })
		})
		left, err := os.ReadDir(stateRoot)
		fixture.Check(t, err)
		if slices.ContainsFunc(left, os.DirEntry.IsDir) {
			t.Errorf("a container's state is left: %v", left)
		}
	})
}

// operate uses every subcommand that leaves a container running.
func operate(t *testing.T, r running) {
	b := r.In(t)
	state := b.State()
	fixture.Expect(t, "the state", state.Status, specs.StateRunning)
	fixture.Expect(t, "the pid", state.Pid, r.standIn.PID)
	if pids := b.HostPIDs(); !slices.Contains(pids, r.standIn.PID) {
		t.Errorf("ps gives %v, without the stand-in %d", pids, r.standIn.PID)
	}
	fixture.Expect(t, "the outcome so far", reportOf(t, b).Outcome, "running")

	fixture.WriteFile(t, r.volume+"/in", "from the host\n", 0o644)
	b.Stdin = strings.NewReader("input\n")
	fixture.Expect(t, "an exec", b.Exec(`cat - /tmp/mark /w/in; echo "$WORD" >/w/out; echo error >&2; exit 3`, "--env", "WORD=word"),
		fixture.Result{Stdout: "input\nkept\nfrom the host\n", Stderr: "error\n", Status: 3})
	b.Stdin = nil
	fixture.Expect(t, "the exec's file", fixture.ReadFile(t, r.volume+"/out"), "word\n")

	fixture.Expect(t, "the status of a run at its limit", b.Exec("sleep 86400", "--wall-clock=100ms", "--report=result.json").Status, 137)
	fixture.Expect(t, "its cause", fixture.Decode[report](t, fixture.ReadFile(t, b.Dir+"/result.json")).Cause, "wall-clock-limit")

	b.Must("pause", b.ID)
	fixture.Expect(t, "the state", b.State().Status, "paused")
	b.Must("resume", b.ID)
	fixture.Expect(t, "the state", b.State().Status, specs.StateRunning)

	b.Must("update", "--memory", "64m", "--pids-limit", "50", b.ID)
	fixture.Expect(t, "the guest's limits", b.Output("cd /sys/fs/cgroup; cat memory.max pids.max"), fmt.Sprintf("%d\n50\n", 64<<20))
	stats := fixture.Decode[struct{ Data types.Stats }](t, b.Must("events", "--stats", b.ID)).Data
	fixture.Expect(t, "the memory limit in the stats", stats.Memory.Usage.Limit, 64<<20)
	fixture.Expect(t, "the pids limit in the stats", stats.Pids.Limit, 50)

	b.Must("kill", b.ID, "USR1")
	r.standIn.AwaitOutput("signalled")
}
