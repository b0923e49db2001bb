package security

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// hasLock tells whether the call has a flock. Only that on its container lasts.
func (p *piped) hasLock() bool {
	files, _ := filepath.Glob(proc(p.process.Pid, "fdinfo/*"))
	for _, file := range files {
		if info, _ := os.ReadFile(file); strings.Contains(string(info), "FLOCK") { // It may have been closed.
			return true
		}
	}
	return false
}

// suspendWithLock keeps the guest from answering until the call has been suspended.
func suspendWithLock(t *testing.T, b *fixture.Bundle, args ...string) *piped {
	pid := find(t, vmm)
	fixture.Check(t, unix.Kill(pid, unix.SIGSTOP))
	defer func() { _ = unix.Kill(pid, unix.SIGCONT) }() // It may be dead.
	call := startPiped(t, b, append(args, b.ID)...)
	fixture.Eventually(t, "the subcommand has the lock", call.hasLock)
	call.signal(unix.SIGSTOP)
	return call
}

// suspendCreate has a hook keep it, since on KVM it could end between two looks.
func suspendCreate(t *testing.T, b *fixture.Bundle) *piped {
	h := hold(filepath.Join(b.Dir, "hook"))
	b.Spec.Hooks = &specs.Hooks{CreateRuntime: h.hooks()}
	b.Save()
	call := startPiped(t, b, "create", b.ID)
	fixture.Eventually(t, "the hook runs", h.isHeld)
	call.signal(unix.SIGSTOP)
	fixture.Check(t, os.Remove(string(h)))
	b.Spec.Hooks = nil
	b.Save()
	return call
}

func (h hold) isHeld() bool {
	_, err := os.Stat(string(h))
	return err == nil
}

func TestAForcedDeletionDoesNotWaitForASuspendedSubcommand(t *testing.T) {
	b := shell(t, idle)
	b.Flags = append(b.Flags, "--allow-egress", "192.0.2.1")
	pinNetwork(t, b)
	b.Save()
	expectClean := watchHost(t, b)
	// Each container is the next one's successor, which a subcommand that wakes up must spare.
	suspended := suspendCreate(t, b)
	promptly(t, b, "delete", "--force", b.ID)
	for _, c := range []struct {
		args, before []string
	}{
		{[]string{"start"}, []string{"create"}},
		{[]string{"pause"}, []string{"run", "--detach"}},
		{[]string{"update", "--cpu-share", "77"}, []string{"run", "--detach"}},
		{[]string{"checkpoint", "--image-path", t.TempDir()}, []string{"run", "--detach"}},
		{nil, []string{"run", "--detach"}},
	} {
		b.Detach(c.before[0], append(c.before[1:], b.ID)...)
		before := holdings(t, b)
		suspended.signal(unix.SIGCONT)
		if suspended.awaitExit(); suspended.status == 0 {
			t.Error("it has succeeded on a deleted container")
		}
		suspended.awaitRelease()
		promptly(t, b, "exec", b.ID, "true")
		expectStillHeld(t, b, before)
		if t.Log(c.args); c.args != nil {
			suspended = suspendWithLock(t, b, c.args...)
		}
		began := time.Now()
		promptly(t, b, "delete", "--force", b.ID)
		t.Logf("the deletion took %v", time.Since(began))
	}
	expectClean()
}

// expectStillHeld checks that a container has kept its state, cgroups, links and rules.
func expectStillHeld(t *testing.T, b *fixture.Bundle, before []string) {
	now := strings.Join(holdings(t, b), "\n")
	for _, held := range before {
		if !strings.HasPrefix(held, "process ") && !strings.Contains(now, held) {
			t.Errorf("the container has lost its %s", held)
		}
	}
}

func TestAHookThatHangsHoldsNothingUp(t *testing.T) {
	for name, c := range map[string]struct {
		poststart bool
		interrupt func(*testing.T, *fixture.Bundle, *piped)
	}{
		"createRuntime and delete": {false, forceDelete},
		"poststart and delete":     {true, forceDelete},
		"createRuntime and TERM":   {false, func(_ *testing.T, _ *fixture.Bundle, call *piped) { call.signal(unix.SIGTERM) }},
		// The id must be free again, with no deletion.
		"createRuntime and KILL": {false, func(t *testing.T, b *fixture.Bundle, call *piped) {
			call.signal(unix.SIGKILL)
			call.awaitExit()
			b.Spec.Hooks.CreateRuntime = nil
			b.Spec.Hooks.Poststop = nil
			b.Save()
			promptly(t, b, "run", b.ID)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			b := shell(t, "true")
			h, stops := hold(filepath.Join(b.Dir, "hook")), filepath.Join(b.Dir, "stops")
			b.Spec.Hooks = &specs.Hooks{CreateRuntime: h.hooks(), Poststop: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "echo >>" + stops}}}}
			if c.poststart {
				b.Spec.Hooks.CreateRuntime, b.Spec.Hooks.Poststart = nil, h.hooks()
			}
			b.Save()
			before := holdings(t, b)
			call := startPiped(t, b, "run", b.ID)
			fixture.Eventually(t, "the hook runs", h.isHeld)
			c.interrupt(t, b, call)
			if call.awaitExit(); call.status == 0 {
				t.Error("run has succeeded")
			}
			call.awaitRelease()
			expectSoonNone(t, func() []string { return heldBeyond(t, before, b) })
			fixture.Expect(t, "a line for each poststop hook", fixture.ReadFile(t, stops), "\n")
		})
	}
}

func forceDelete(t *testing.T, b *fixture.Bundle, _ *piped) {
	promptly(t, b, "delete", "--force", b.ID)
}

func TestAForcedDeletionDuringASidecarsRun(t *testing.T) {
	s := newTestbed(t)
	expectAsBefore, b := s.watch(), s.sidecar(idle)
	b.Save()
	rounds := map[bool]int{false: 12, true: 200}[fixture.Stress()]
	for _, moment := range moments(seeded(t), rounds, 100*time.Millisecond) {
		call := startPiped(t, b, "run", b.ID)
		fixture.Eventually(t, "the id is taken", func() bool { _, err := os.Stat(filepath.Join(b.StateRoot, b.ID, "state.json")); return err == nil })
		time.Sleep(moment)
		forceDelete(t, b, call)
		call.awaitExit()
		call.awaitRelease()
	}
	expectAsBefore()
	s.must("checkpoint", "--leave-running", "--image-path", t.TempDir())

	// The owner's deletion does not wait for a sidecar either.
	call := startPiped(t, b, "run", b.ID)
	fixture.Eventually(t, "the sidecar has a stand-in", func() bool { return lookFor(standIn) != 0 })
	s.must("delete", "--force")
	call.awaitExit()
	call.awaitRelease()
}
