package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// bindSharedMemory mounts a /dev/shm such as an engine makes, and returns its source.
func bindSharedMemory(t *testing.T, b *fixture.Bundle) string {
	dir := fixture.Mount(t, t.TempDir()+"/shm", "tmpfs", "size=8m")
	b.Bind(dir, "/dev/shm")
	return dir
}

func expectStoppedWithOwner(t *testing.T, owner, sidecar *fixture.Bundle, got fixture.Result) {
	t.Helper()
	if got.Status != 137 || strings.Count(got.Stderr, "\n") != 1 || !strings.HasPrefix(got.Stderr, "csbx: ") || !strings.Contains(got.Stderr, owner.ID) {
		t.Errorf("want 137 and one line that names %s, got %v", owner.ID, got)
	}
	report := fixture.Decode[struct{ Outcome, Cause string }](t, sidecar.Must("report", sidecar.ID))
	if report.Outcome != "stopped" || report.Cause != "owner-stopped" {
		t.Errorf("the report says %+v", report)
	}
}

func TestSidecars(t *testing.T) {
	const idle = "echo ready; exec sleep 86400"
	x := fixture.Shell(t, `echo served >/tmp/index.html; echo shared >/dev/shm/note; httpd -p 127.0.0.1:80 -h /tmp
		trap 'exit 7' TERM; echo ready; sleep 86400 & wait`).WithMemory(256)
	memory := bindSharedMemory(t, x)
	owner := x.Start()
	owner.AwaitOutput("ready")

	a := fixture.Shell(t, idle).Beside(x, "net").WithMemory(64)
	first := a.Start()
	first.AwaitOutput("ready")
	fixture.Expect(t, "with only the network shared", a.Output("wget -qO- http://127.0.0.1; ls /tmp; cat /sys/fs/cgroup/memory.max; pidof httpd || true"), "served\n67108864\n")

	t.Run("no namespace of the host stands for it", func(t *testing.T) {
		for _, name := range []string{"net", "pid", "ipc", "uts"} {
			own, ownErr := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", first.PID, name))
			hosts, hostsErr := os.Readlink("/proc/thread-self/ns/" + name)
			if fixture.Check(t, errors.Join(ownErr, hostsErr)); own == hosts {
				t.Errorf("a container on runc that joined its %s namespace would have the host's", name)
			}
		}
	})
	t.Run("limits", func(t *testing.T) {
		a := a.In(t)
		a.Must("update", "--memory", fmt.Sprint(96<<20), a.ID)
		if own, owners := readStats(t, a).Memory.Usage.Limit, readStats(t, x.In(t)).Memory.Usage.Limit; own != 96<<20 || owners != 256<<20 {
			t.Errorf("the limits are %d and %d", own, owners)
		}
	})
	t.Run("refusals", func(t *testing.T) {
		expectRefusal(t, fixture.Shell(t, "true").Beside(x, "pid").Run(), "add --network container:"+x.ID)
		elsewhere := fixture.Shell(t, "true").Beside(x, "net")
		elsewhere.StateRoot = t.TempDir()
		expectRefusal(t, elsewhere.Run(), "another --root")
	})
	t.Run("a sidecar of a sidecar while the owner is paused", func(t *testing.T) {
		x := x.In(t)
		x.Must("pause", x.ID)
		defer x.Must("resume", x.ID)
		nested := fixture.Shell(t, "cat /proc/1/comm; netstat -ltn | grep -c 127.0.0.1:80; exit 5").Beside(a, "net", "pid", "ipc")
		expect(t, nested.Run(), fixture.Result{Stdout: "sleep\n1\n", Status: 5})
	})
	t.Run("restarts leave nothing", func(t *testing.T) {
		again := fixture.Shell(t, "ls /dev/shm; touch /dev/shm/left").Beside(x, "net")
		bindSharedMemory(t, again)
		held := func() (descriptors int) {
			for _, pid := range x.In(t).HostPIDs() {
				open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
				descriptors += len(open)
			}
			return descriptors
		}
		expect(t, again.Run(), fixture.Result{})
		before := held()
		for range 2 {
			expect(t, again.Run(), fixture.Result{})
		}
		fixture.Eventually(t, "the sandbox has closed what the sidecars had open", func() bool { return held() <= before })
		expectNothingLeft(t, again)
	})

	b := fixture.Shell(t, "cat /dev/shm/note; pidof httpd | wc -l; "+idle).Beside(x, "net", "pid", "ipc")
	b.Bind(memory, "/dev/shm")
	second := b.Start()
	second.AwaitOutput("ready")
	x.Must("kill", x.ID, "TERM")
	expect(t, owner.Wait(), fixture.Result{Stdout: "ready\n", Status: 7})
	expectStoppedWithOwner(t, x, a, first.Wait())
	expectStoppedWithOwner(t, x, b, second.Wait())
	fixture.Expect(t, "with the owner's /dev/shm and processes", second.Wait().Stdout, "shared\n1\nready\n")
}

// The sidecar names the network by the file that it is pinned to, and asks for
// no policy and for privileges.
func TestASidecarCannotWidenItsOwnersPolicies(t *testing.T) {
	x := fixture.Idle(t).WithMemory(256)
	x.Flags = []string{"--profile", "c-build", "--allow-egress", "203.0.113.1:80"}
	w := wire(t, x, "10.0.0.1")
	x.Start()
	sidecar := func(script string) *fixture.Bundle {
		b := fixture.Shell(t, script).Beside(x, "pid").WithMemory(64)
		b.Join(specs.NetworkNamespace, w.container.path())
		b.Spec.Linux.Seccomp = nil
		b.Grant("CAP_SYS_ADMIN", "CAP_NET_ADMIN")
		return b
	}
	got := sidecar("/bin/wget -qO- http://203.0.113.1; /bin/wget -qO- http://203.0.113.2 2>/dev/null || echo denied; exec unshare -n true").Run()
	if got.Stdout != "hello\ndenied\n" || got.Status != 159 {
		t.Errorf("want the owner's list and filter, got %v", got)
	}
	wider := sidecar("true")
	wider.Flags = []string{"--profile", "c-debug"}
	expectRefusal(t, wider.Run(), "c-build", "could widen")

	b := sidecar("echo ready; exec sleep 86400")
	waiting := b.Start()
	waiting.AwaitOutput("ready")
	x.Must("kill", x.ID, "TERM")
	expectStoppedWithOwner(t, x, b, waiting.Wait())
}

// atOnce runs each function as a subtest, all at the same time.
func atOnce(t *testing.T, tests map[string]func(*testing.T)) {
	var all sync.WaitGroup
	for name, test := range tests {
		all.Go(func() { t.Run(name, test) })
	}
	all.Wait()
}

func TestSubcommandsThatMeetInOneSandbox(t *testing.T) {
	x := fixture.Idle(t).WithMemory(128)
	x.Start()
	sidecars := []*fixture.Bundle{
		fixture.Shell(t, "exec sleep 86400").Beside(x, "net").WithMemory(512), fixture.Shell(t, "exec sleep 86400").Beside(x, "net").WithMemory(512),
	}
	atOnce(t, map[string]func(*testing.T){
		"a sidecar":       func(t *testing.T) { sidecars[0].In(t).Start() },
		"another sidecar": func(t *testing.T) { sidecars[1].In(t).Start() },
		"an update":       func(t *testing.T) { x.In(t).Must("update", "--memory", "120m", "--pids-limit", "99", x.ID) },
		"a checkpoint": func(t *testing.T) {
			got := x.In(t).Call("checkpoint", "--leave-running", "--image-path", t.TempDir(), x.ID)
			if got.Status != 0 && !strings.Contains(got.Stderr, "a sidecar is running") {
				t.Errorf("want a checkpoint of the container alone, or a refusal; got %v", got)
			}
		},
	})
	expect(t, x.Exec("cd /sys/fs/cgroup; cat memory.max pids.max"), fixture.Result{Stdout: fmt.Sprintf("%d\n99\n", 120<<20)})
	if guest := number(t, x.Output(printMemoryMiB)); guest < 120+2*512 {
		t.Errorf("the guest has %d MiB for all three", guest)
	}

	atOnce(t, map[string]func(*testing.T){
		"a sidecar's update":   func(t *testing.T) { sidecars[0].In(t).Call("update", "--memory", "64m", sidecars[0].ID) },
		"a sidecar's deletion": func(t *testing.T) { sidecars[1].In(t).Must("delete", "--force", sidecars[1].ID) },
		"the first's deletion": func(t *testing.T) { x.In(t).Must("delete", "--force", x.ID) },
	})
	sidecars[0].Must("delete", "--force", sidecars[0].ID)
	for _, b := range append(sidecars, x) {
		expectNothingLeft(t, b)
	}
}
