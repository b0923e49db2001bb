package security

import (
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

const egressProxy role = `^csbx-egress-proxy`

func TestConfinementOfTheEgressProxy(t *testing.T) {
	b := shell(t, "echo up; "+idle)
	b.Flags = append(b.Flags, "--allow-egress", "one.test:443")
	pinNetwork(t, b)
	expectClean := watchHost(t, b)
	first := b.Start()
	first.AwaitOutput("up")
	// It answers only once it is confined.
	b.Must("update", "--allow-egress", "one.test:443", b.ID)

	pid := find(t, egressProxy)
	c := confinement{role: egressProxy, namespaces: []string{"mnt", "pid", "ipc", "uts"}, root: []string{}}
	c.checkThreads(t, pid)
	c.checkView(t, pid)
	if mounts := fixture.ReadFile(t, proc(pid, "mountinfo")); strings.Count(mounts, "\n") != 1 {
		t.Errorf("it has the mounts\n%s", mounts)
	}
	descriptors, err := os.ReadDir(proc(pid, "fd"))
	fixture.Check(t, err)
	for _, fd := range descriptors {
		if target, _ := os.Readlink(proc(pid, "fd/"+fd.Name())); strings.HasPrefix(target, "/") {
			t.Errorf("it has %s open", target)
		}
	}
	if !slices.Contains(b.HostPIDs(), pid) {
		t.Error("it is outside the container's cgroup")
	}

	fixture.Check(t, unix.Kill(pid, unix.SIGKILL))
	got := first.Wait()
	if expectFailure(t, got, "the egress proxy died"); got.Status != statusLost {
		t.Errorf("got %v", got)
	}
	b.Must("delete", b.ID)
	expectClean()
}
