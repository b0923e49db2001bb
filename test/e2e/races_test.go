package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// atOnce runs each function as a subtest, all at the same time.
func atOnce(t *testing.T, tests map[string]func(*testing.T)) {
	var all sync.WaitGroup
	for name, test := range tests {
		all.Go(func() { t.Run(name, test) })
	}
	all.Wait()
}

func TestSubcommandsThatMeetInOneSandbox(t *testing.T) {
	x := withMemory(fixture.Idle(t), 128)
	first := x.Start()
	sidecars := []*fixture.Bundle{
		withMemory(sidecarOf(t, x, first.PID, "exec sleep 86400", "net"), 128), withMemory(sidecarOf(t, x, first.PID, "exec sleep 86400", "net"), 128),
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
	// Only on Firecracker does the VM grow.
	const probe = `cd /sys/fs/cgroup; cat memory.max pids.max; awk '/MemTotal/ { print ($2 > 3 * 128 * 1024) }' /proc/meminfo`
	expect(t, x.Exec(probe), fixture.Result{Stdout: fmt.Sprintf("%d\n99\n%s\n", 120<<20, map[bool]string{true: "1", false: "0"}[fixture.OnFirecracker()])})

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
