package sandbox

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func identify(t *testing.T, pid int) hostproc.Process {
	t.Helper()
	process, err := hostproc.Identify(pid)
	check(t, err)
	return process
}

// add saves a container, and the sandbox that it is the first of, if any.
func add(t *testing.T, root state.Root, c state.Container, s *state.Sandbox) *Member {
	t.Helper()
	c.Process = &specs.Process{}
	entry, err := root.Claim(c)
	check(t, err)
	t.Cleanup(entry.Close)
	if s != nil {
		saved, err := entry.OpenSandbox()
		check(t, err)
		defer saved.Close()
		saved.Sandbox = *s
		saved.Format, saved.ID, saved.Monitor, saved.User = state.Format, c.ID, c.StandIn, c.User
		check(t, saved.Save())
	}
	return MemberOf(entry, NewLog(nil, false, false))
}

func limitOf(memory int64) specs.LinuxResources {
	return specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &memory}}
}

// withSidecar returns a first container, and a sidecar that has only just claimed its id.
func withSidecar(t *testing.T) (first, sidecar *Member) {
	root, self := state.Root(t.TempDir()), identify(t, os.Getpid())
	first = add(t, root, state.Container{ID: "first", User: 70, Status: specs.StateRunning, StandIn: self, Resources: limitOf(1)}, &state.Sandbox{})
	return first, add(t, root, state.Container{ID: "side", Joined: "first", User: 70, Status: specs.StateCreating, Creator: self, Resources: limitOf(20)}, nil)
}

func TestRoomIsCountedForLimitsThatAreOnTheirWay(t *testing.T) {
	first, _ := withSidecar(t)
	root, self := first.entry.Root, first.entry.StandIn
	for _, c := range []state.Container{
		{ID: "updating", User: 70, StandIn: self, Resources: limitOf(1), WantedResources: new(limitOf(300))},
		{ID: "stopped", User: 70, Resources: limitOf(4000)},
		{ID: "earlier", User: 72, StandIn: self, Resources: limitOf(50000)},
	} {
		c.Joined, c.Status = "first", specs.StateRunning
		add(t, root, c, nil)
	}
	check(t, first.with(func(s *Sandbox) error {
		s.Size.UnlimitedMiB = 1
		for name, c := range map[string]struct {
			pod    bool
			limits []int64
			want   protocol.Memory
		}{
			"a limit":              {false, []int64{7}, protocol.Memory{Least: 328}},
			"none":                 {false, []int64{0}, protocol.Memory{Least: 321, Most: 321 + 1<<20}},
			"from none to a limit": {false, []int64{0, 7}, protocol.Memory{Least: 328, Most: 328 + 1<<20}},
			"in a pod":             {true, []int64{9, 7}, protocol.Memory{Least: 329}},
		} {
			if s.Pod = c.pod; s.wantedMemory("new", c.limits) != c.want {
				t.Errorf("%s: got %+v", name, s.wantedMemory("new", c.limits))
			}
		}
		return nil
	}))
}

func TestACheckpointAndANewSidecarExcludeEachOther(t *testing.T) {
	first, sidecar := withSidecar(t)
	wantRefusal(t, "the checkpoint", first.Checkpoint(t.Context(), t.TempDir(), true), "sidecar is running")

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	joining := &Pending{Member: sidecar, placement: &Placement{sidecar: true}}
	defer joining.Close()
	if err := first.change(t.Context(), func(*Sandbox) error { return joining.join(ctx) }); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("under the sandbox's lock, joining gave %v", err)
	}
}

func TestAMemberDoesNotReachALaterSandboxOfTheSameID(t *testing.T) {
	first, sidecar := withSidecar(t)
	check(t, sidecar.with(func(*Sandbox) error { return nil }), first.entry.Remove())
	add(t, first.entry.Root, state.Container{ID: "first", User: 72}, &state.Sandbox{})
	for _, m := range []*Member{first, sidecar} {
		if err := m.with(func(*Sandbox) error { return nil }); !errors.Is(err, protocol.ErrNotRunning) {
			t.Errorf("%s got %v", m.id(), err)
		}
	}
}

func TestAMemberStillExistsWhenItsSandboxIsDeletedUnderIt(t *testing.T) {
	first, sidecar := withSidecar(t)
	if err := sidecar.change(t.Context(), func(*Sandbox) error { return first.entry.Remove() }); !errors.Is(err, protocol.ErrNotRunning) {
		t.Errorf("got %v", err)
	}
}

func TestAContainerWhoseCgroupWasRefusedCanLeave(t *testing.T) {
	m := add(t, state.Root(t.TempDir()), state.Container{ID: "x", ReportDir: t.TempDir(), Cgroup: state.Cgroup{Path: "/no/slice", Systemd: true}}, nil)
	_, err := m.Begin(t.Context(), nil, StandIn{})
	wantRefusal(t, "the creation", err, "slice:prefix:name")
	check(t, m.Leave())
}

func TestASandboxOfAnEarlierProtocolCanOnlyBeEnded(t *testing.T) {
	monitor := exec.Command("sleep", "86400")
	check(t, monitor.Start())
	defer func() { _, _ = monitor.Process.Kill(), monitor.Wait() }()
	m := add(t, state.Root(t.TempDir()), state.Container{ID: "old", Status: specs.StateRunning, StandIn: identify(t, monitor.Process.Pid)}, &state.Sandbox{})
	if err := m.Pause(t.Context()); !errors.Is(err, protocol.ErrUnsupported) {
		t.Errorf("a pause gave %v", err)
	}
	if check(t, m.Stop(t.Context(), true, time.Hour)); m.entry.StandIn.Alive() {
		t.Error("its monitor lives")
	}
	check(t, m.Leave())
}
