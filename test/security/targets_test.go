package security

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// target is a use of a subcommand, to be killed. Its name starts with the subcommand.
type target struct {
	name string
	// kills is how many the short form of the test makes.
	kills   int
	prepare func(*testbed) round
	// duration is measured, unless it is given.
	duration time.Duration
}

// round is one call of a target.
type round struct {
	b    *fixture.Bundle
	args []string
	// then checks that later subcommands work, and puts the testbed back.
	then func()
	// disposable says that no other round needs its container.
	disposable bool
}

var targets = []target{
	{name: "completion", kills: 2, prepare: plain("completion", "bash")},
	{name: "features", kills: 2, prepare: plain("features")},
	{name: "list", kills: 2, prepare: plain("list")},
	{name: "profile", kills: 2, prepare: plain("profile", "seccomp", "c-build")},
	// The real one would change this machine's engines.
	{name: "install --dry-run", kills: 2, prepare: plain("install", "--dry-run", "--undo")},
	{name: "spec", kills: 4, prepare: (*testbed).spec},
	{name: "state", kills: 2, prepare: onOwner("state")},
	{name: "report", kills: 4, prepare: onOwner("report")},
	{name: "ps --guest", kills: 4, prepare: onOwner("ps", "--guest")},
	{name: "events", kills: 4, prepare: onOwner("events", "--interval", "10ms"), duration: 300 * time.Millisecond},
	{name: "kill", kills: 4, prepare: plain("kill", "--all", ownerID, "CONT")},
	{name: "exec", kills: 24, prepare: plain("exec", ownerID, "true")},
	{name: "exec --detach", kills: 8, prepare: (*testbed).execDetached},
	{name: "exec with a limit", kills: 6, prepare: plain("exec", "--wall-clock", "1h", ownerID, "sleep", "86400"), duration: time.Second},
	{name: "exec --ignore-paused", kills: 2, prepare: (*testbed).execPaused, duration: time.Second},
	{name: "pause", kills: 8, prepare: (*testbed).pause},
	{name: "resume", kills: 8, prepare: (*testbed).resume},
	{name: "update", kills: 8, prepare: (*testbed).update},
	{name: "update --allow-egress", kills: 4, prepare: onOwner("update", "--allow-egress", "192.0.2.1")},
	{name: "cp out", kills: 4, prepare: (*testbed).copyOut},
	{name: "cp in", kills: 4, prepare: (*testbed).copyIn},
	{name: "checkpoint --leave-running", kills: 3, prepare: (*testbed).checkpointOwner},
	{name: "run of a sidecar", kills: 10, prepare: (*testbed).runSidecar},
	{name: "start of a sidecar", kills: 4, prepare: func(s *testbed) round { return s.start(s.sidecar(idle)) }},
	{name: "delete of a sidecar", kills: 4, prepare: func(s *testbed) round { return s.delete(s.sidecar(idle)) }},
	{name: "create", kills: 5, prepare: (*testbed).create},
	{name: "run", kills: 3, prepare: (*testbed).run},
	{name: "start", kills: 3, prepare: func(s *testbed) round { return s.start(s.fresh(idle)) }},
	{name: "delete", kills: 3, prepare: func(s *testbed) round { return s.delete(s.fresh(idle)) }},
	{name: "checkpoint", kills: 3, prepare: (*testbed).checkpoint},
	{name: "restore", kills: 3, prepare: (*testbed).restore},
	{name: "diff", kills: 3, prepare: (*testbed).diff},
	{name: "do", kills: 3, prepare: (*testbed).do},
	// Its first trial of a VM is well under way by then.
	{name: "check", kills: 2, prepare: plain("check"), duration: 3 * time.Second},
}

// ownerID stands for the id of a testbed's owner.
const ownerID = "OWNER"

func plain(args ...string) func(*testbed) round {
	return func(s *testbed) round {
		args := slices.Clone(args)
		if i := slices.Index(args, ownerID); i >= 0 {
			args[i] = s.owner.ID
		}
		return round{b: s.owner, args: args}
	}
}

func onOwner(args ...string) func(*testbed) round { return plain(append(args, ownerID)...) }

func (s *testbed) spec() round {
	dir := s.outputDir()
	return round{b: s.owner, args: []string{"spec", "--bundle", dir}, then: func() {
		if text, _ := os.ReadFile(dir + "/config.json"); !json.Valid(text) { // There may be none.
			promptly(s.t, s.owner, "spec", "--bundle", dir)
		}
	}}
}

func (s *testbed) execDetached() round {
	return round{b: s.owner, args: []string{"exec", "--detach", "--pid-file", s.outputDir() + "/pid", s.owner.ID, "true"}}
}

func (s *testbed) execPaused() round {
	s.must("pause")
	return round{b: s.owner, args: []string{"exec", "--ignore-paused", s.owner.ID, "true"}, then: func() {
		s.must("checkpoint", "--leave-running", "--image-path", s.outputDir())
		waiting := startPiped(s.t, s.owner, "exec", "--ignore-paused", s.owner.ID, "true")
		fixture.Eventually(s.t, "the next exec has a stand-in", func() bool { return lookFor(standIn) != 0 })
		s.must("resume")
		if waiting.awaitExit(); waiting.status != 0 {
			s.t.Errorf("the next exec ended with %d", waiting.status)
		}
	}}
}

// expectStatusToHold checks that the owner is frozen only if it is said to be.
func (s *testbed) expectStatusToHold() {
	if s.owner.State().Status == "paused" {
		s.must("resume")
	}
	promptly(s.t, s.owner, "exec", s.owner.ID, "true")
}

func (s *testbed) pause() round {
	return round{b: s.owner, args: []string{"pause", s.owner.ID}, then: s.expectStatusToHold}
}

func (s *testbed) resume() round {
	s.must("pause")
	return round{b: s.owner, args: []string{"resume", s.owner.ID}, then: s.expectStatusToHold}
}

// update checks that the limit in the guest is the one that a checkpoint would be given.
func (s *testbed) update() round {
	s.updates++
	return round{b: s.owner, args: []string{"update", "--pids-limit", fmt.Sprint(1000 + s.updates), s.owner.ID}, then: func() {
		inGuest := promptly(s.t, s.owner, "exec", s.owner.ID, "cat", "/sys/fs/cgroup/pids.max")
		saved := fixture.Decode[struct{ Resources specs.LinuxResources }](s.t, fixture.ReadFile(s.t, filepath.Join(s.owner.StateRoot, s.owner.ID, "state.json")))
		if want := fmt.Sprintln(*saved.Resources.Pids.Limit); inGuest != want {
			s.t.Errorf("the guest has the limit %q, and the state %q", inGuest, want)
		}
	}}
}

func (s *testbed) copyOut() round {
	return round{b: s.owner, args: []string{"cp", s.owner.ID + ":/bin/busybox", s.outputDir()}}
}

func (s *testbed) copyIn() round {
	return round{b: s.owner, args: []string{"cp", s.owner.Rootfs + "/bin/busybox", s.owner.ID + ":/output"}}
}

func (s *testbed) checkpointOwner() round {
	return round{b: s.owner, args: []string{"checkpoint", "--leave-running", "--image-path", s.outputDir(), s.owner.ID}, then: s.expectStatusToHold}
}

// deleting returns a round after which the container is deleted, whatever it has become.
func (s *testbed) deleting(b *fixture.Bundle, args ...string) round {
	b.Save()
	return round{b: b, args: append(args, b.ID), then: func() { promptly(s.t, b, "delete", "--force", b.ID) }, disposable: true}
}

// runSidecar takes the same id again at once.
func (s *testbed) runSidecar() round {
	b := s.sidecar("true")
	r := s.deleting(b, "run")
	remove := r.then
	r.then = func() {
		remove()
		promptly(s.t, b, "run", b.ID)
	}
	return r
}

func (s *testbed) create() round {
	return s.deleting(s.fresh(idle), "create", "--pid-file", s.outputDir()+"/pid")
}

func (s *testbed) run() round { return s.deleting(s.fresh("true"), "run") }

func (s *testbed) start(b *fixture.Bundle) round {
	b.Spec.Process.Args = []string{"sh", "-c", "echo up; " + idle}
	container := b.Create()
	return round{b: b, args: []string{"start", b.ID}, then: func() {
		if b.State().Status == specs.StateCreated {
			if output := fixture.ReadFile(s.t, container.StdoutPath); output != "" {
				s.t.Errorf("a created container has printed %q", output)
			}
			promptly(s.t, b, "start", b.ID)
		}
		container.AwaitOutput("up")
		promptly(s.t, b, "delete", "--force", b.ID)
	}, disposable: true}
}

func (s *testbed) delete(b *fixture.Bundle) round {
	b.Start()
	return s.deleting(b, "delete", "--force")
}

func (s *testbed) checkpoint() round {
	b := s.fresh(idle)
	b.Start()
	return s.deleting(b, "checkpoint", "--image-path", s.outputDir())
}

func (s *testbed) restore() round {
	if s.image == "" {
		b := s.fresh(idle)
		b.Start()
		s.image = b.Checkpoint()
	}
	return s.deleting(s.fresh(idle), "restore", "--detach", "--image-path", s.image)
}

func (s *testbed) diff() round {
	if s.confined == nil {
		s.confined = s.fresh(idle)
		s.confined.Flags = append(s.confined.Flags, "--profile", "c-build")
		s.confined.Start()
	}
	return round{b: s.confined, args: []string{"diff", s.confined.ID}}
}

// do is left to remove its own container.
func (s *testbed) do() round {
	b := s.fresh("")
	return round{b: b, args: []string{"do", "--name", b.ID, "--keep", s.outputDir(), "--", "touch", "made"}, disposable: true}
}

// testbed is a running container, on which and beside which subcommands are killed.
type testbed struct {
	t       *testing.T
	owner   *fixture.Bundle
	monitor int
	// tmp is the subcommands' TMPDIR. They and the owner write their files below output.
	tmp, output       string
	expectNothingLeft func()

	// These last for one target.
	bundles  []*fixture.Bundle
	confined *fixture.Bundle
	image    string
	updates  int
}

func newTestbed(t *testing.T) *testbed {
	s := &testbed{t: t, owner: shell(t, idle), tmp: t.TempDir()}
	b := s.owner
	b.Env = append(b.Env, "TMPDIR="+s.tmp)
	b.Spec.Annotations = map[string]string{"io.csbx.egress.allow": "192.0.2.1"}
	b.Spec.Linux.Resources.Pids = &specs.LinuxPids{Limit: new(int64(1000))}
	s.output = b.Volume("/output")
	pinNetwork(t, b)
	s.expectNothingLeft = watchHost(t, b)
	s.monitor = b.Start().PID
	return s
}

func (s *testbed) in(t *testing.T) *testbed {
	inner := *s
	inner.t, inner.owner = t, s.owner.In(t)
	return &inner
}

func (s *testbed) must(args ...string) string {
	s.t.Helper()
	return promptly(s.t, s.owner, append(args, s.owner.ID)...)
}

func (s *testbed) outputDir() string {
	dir, err := os.MkdirTemp(s.output, "round")
	fixture.Check(s.t, err)
	return dir
}

// fresh returns the bundle of another container.
func (s *testbed) fresh(script string) *fixture.Bundle {
	b := shell(s.t, script)
	b.Env, b.StateRoot = append(b.Env, "TMPDIR="+s.tmp), s.owner.StateRoot
	s.bundles = append(s.bundles, b)
	return b
}

func (s *testbed) sidecar(script string) *fixture.Bundle {
	b := s.fresh(script)
	b.Join(specs.NetworkNamespace, proc(s.monitor, "ns/net"))
	return b
}

// conclude follows a call that has exited. Only a container may still hold its output.
func (s *testbed) conclude(r round, call *piped) {
	s.t.Helper()
	var state specs.State
	_ = json.Unmarshal([]byte(r.b.Call("state", r.b.ID).Stdout), &state) // There may be none.
	if state.Pid == 0 {
		call.awaitRelease()
	}
	if r.then != nil {
		r.then()
	}
	call.awaitRelease()
}

// watch notes what the host and the owner's guest hold. The function that it
// returns waits until they hold nothing else.
func (s *testbed) watch() func() {
	count := func(path string) int {
		entries, _ := os.ReadDir(path)
		return len(entries)
	}
	list := func() []string {
		held := slices.Concat(holdings(s.t, s.owner), temporaryFiles(s.tmp, s.output, fixture.DataDir()))
		for _, b := range s.bundles {
			held = append(held, cgroupsNamed(b.ID)...)
		}
		containers, _ := filepath.Glob(s.owner.StateRoot + "/*")
		// The mounts are the bundles' own, which go with the subtest.
		return append(slices.DeleteFunc(held, func(one string) bool { return strings.HasPrefix(one, "mount ") && strings.Contains(one, " - overlay ") }), containers...)
	}
	before, descriptors := list(), count(proc(s.monitor, "fd"))
	return func() {
		s.t.Helper()
		if s.confined != nil {
			promptly(s.t, s.confined, "delete", "--force", s.confined.ID)
		}
		expectSoonNone(s.t, func() []string {
			left := slices.DeleteFunc(list(), func(one string) bool { return slices.Contains(before, one) })
			if now := count(proc(s.monitor, "fd")); now > descriptors {
				left = append(left, fmt.Sprintf("%d descriptors of the monitor", now-descriptors))
			}
			if inGuest := s.must("ps", "--guest"); strings.Count(inGuest, "\n") != 2 {
				left = append(left, inGuest)
			}
			return left
		})
	}
}
