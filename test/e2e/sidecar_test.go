package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// sidecarOf returns a bundle that joins namespaces of a stand-in, as Docker names them.
func sidecarOf(t *testing.T, owner *fixture.Bundle, pid int, script string, namespaces ...string) *fixture.Bundle {
	b := fixture.Shell(t, script)
	b.StateRoot = owner.StateRoot
	kinds := map[string]specs.LinuxNamespaceType{"net": specs.NetworkNamespace, "pid": specs.PIDNamespace, "ipc": specs.IPCNamespace}
	for _, name := range namespaces {
		b.Join(kinds[name], fmt.Sprintf("/proc/%d/ns/%s", pid, name))
	}
	return b
}

func withMemory(b *fixture.Bundle, mib int64) *fixture.Bundle {
	b.Spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(mib << 20)}
	return b
}

// bindSharedMemory mounts a /dev/shm such as an engine makes, and returns its source.
func bindSharedMemory(t *testing.T, b *fixture.Bundle) string {
	dir := t.TempDir() + "/shm"
	fixture.Check(t, os.Mkdir(dir, 0o755))
	fixture.Check(t, unix.Mount("shm", dir, "tmpfs", 0, "size=8m"))
	t.Cleanup(func() { fixture.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	b.Bind(dir, "/dev/shm")
	return dir
}

func expectStoppedWithOwner(t *testing.T, owner, sidecar *fixture.Bundle, got fixture.Result) {
	t.Helper()
	if got.Status != 137 || strings.Count(got.Stderr, "\n") != 1 || !strings.HasPrefix(got.Stderr, "csbx: ") || !strings.Contains(got.Stderr, owner.ID) {
		t.Errorf("want 137 and one line that names %s, got %v", owner.ID, got)
	}
	var report struct{ Outcome, Cause string }
	fixture.Check(t, json.Unmarshal([]byte(sidecar.Must("report", sidecar.ID)), &report))
	if report.Outcome != "stopped" || report.Cause != "owner-stopped" {
		t.Errorf("the report says %+v", report)
	}
}

func TestSidecars(t *testing.T) {
	const idle = "echo ready; exec sleep 86400"
	x := withMemory(fixture.Shell(t, `echo served >/tmp/index.html; echo shared >/dev/shm/note; httpd -p 127.0.0.1:80 -h /tmp
		trap 'exit 7' TERM; echo ready; sleep 86400 & wait`), 256)
	memory := bindSharedMemory(t, x)
	owner := x.Start()
	owner.AwaitOutput("ready")

	a := withMemory(sidecarOf(t, x, owner.PID, idle, "net"), 64)
	first := a.Start()
	first.AwaitOutput("ready")
	if got := a.Output("wget -qO- http://127.0.0.1; ls /tmp; cat /sys/fs/cgroup/memory.max; pidof httpd || true"); got != "served\n67108864\n" {
		t.Errorf("want the network alone to be shared, got %q", got)
	}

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
	t.Run("limits that the VM was not sized for", func(t *testing.T) {
		got := withMemory(sidecarOf(t, x, owner.PID, "awk '/MemTotal/ { print ($2 > 608 * 1024) }' /proc/meminfo", "net"), 256).Run()
		// Only on Firecracker does it grow.
		expect(t, got, fixture.Result{Stdout: map[bool]string{true: "1\n", false: "0\n"}[fixture.OnFirecracker()]})
	})
	t.Run("refusals", func(t *testing.T) {
		expectRefusal(t, sidecarOf(t, x, owner.PID, "true", "pid").Run(), "add --network container:"+x.ID)
		elsewhere := sidecarOf(t, x, owner.PID, "true", "net")
		elsewhere.StateRoot = t.TempDir()
		expectRefusal(t, elsewhere.Run(), "another --root")
		expectRefusal(t, withMemory(sidecarOf(t, x, owner.PID, "true", "net"), 1<<20).Run(), "does not fit")
	})
	t.Run("a sidecar of a sidecar while the owner is paused", func(t *testing.T) {
		x := x.In(t)
		x.Must("pause", x.ID)
		defer x.Must("resume", x.ID)
		nested := sidecarOf(t, x, first.PID, "cat /proc/1/comm; netstat -ltn | grep -c 127.0.0.1:80; exit 5", "net", "pid", "ipc")
		expect(t, nested.Run(), fixture.Result{Stdout: "sleep\n1\n", Status: 5})
	})
	t.Run("restarts leave nothing", func(t *testing.T) {
		again := sidecarOf(t, x, owner.PID, "ls /dev/shm; touch /dev/shm/left", "net")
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

	b := sidecarOf(t, x, owner.PID, "cat /dev/shm/note; pidof httpd | wc -l; "+idle, "net", "pid", "ipc")
	b.Bind(memory, "/dev/shm")
	second := b.Start()
	second.AwaitOutput("ready")
	x.Must("kill", x.ID, "TERM")
	expect(t, owner.Wait(), fixture.Result{Stdout: "ready\n", Status: 7})
	expectStoppedWithOwner(t, x, a, first.Wait())
	expectStoppedWithOwner(t, x, b, second.Wait())
	if got := second.Wait().Stdout; got != "shared\n1\nready\n" {
		t.Errorf("want the owner's /dev/shm and processes, got %q", got)
	}
}

// The sidecar names the network by the file that it is pinned to, and asks for
// no policy and for privileges.
func TestASidecarCannotWidenItsOwnersPolicies(t *testing.T) {
	x := withMemory(fixture.Idle(t), 256)
	x.Flags = []string{"--profile", "c-build", "--allow-egress", "203.0.113.1:80"}
	w := wire(t, x, "10.0.0.1")
	owner := x.Start()
	sidecar := func(script string) *fixture.Bundle {
		b := withMemory(sidecarOf(t, x, owner.PID, script, "pid"), 64)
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
