package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runc/types"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

func expectStatus(t *testing.T, b *fixture.Bundle, want specs.ContainerState) {
	t.Helper()
	if got := b.State().Status; got != want {
		t.Fatalf("the container is %s, want %s", got, want)
	}
}

// expectRefusal wants a failure that is explained in one line.
func expectRefusal(t *testing.T, got fixture.Result, words ...string) {
	t.Helper()
	if fixture.ExpectRefusal(t, got, words...); strings.Count(got.Stderr, "\n") != 1 {
		t.Errorf("want one line, got %v", got)
	}
}

func readStats(t *testing.T, b *fixture.Bundle) types.Stats {
	t.Helper()
	return fixture.Decode[struct{ Data types.Stats }](t, b.Must("events", "--stats", b.ID)).Data
}

func TestLifecycle(t *testing.T) {
	b := fixture.Shell(t, `echo program >>/w/order; trap 'exit 7' TERM; echo ready; while :; do echo >>/w/ticks; sleep 0.2; done`)
	dir := b.Volume("/w")
	b.WithMemory(64)
	hook := func(name, dir string) []specs.Hook {
		script := fmt.Sprintf(`echo "$0 $(sed 's/.*"status":"\([a-z]*\)".*/\1/')" >>%s/order`, dir)
		return []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", script, name}, Env: []string{"PATH=/usr/bin:/bin"}}}
	}
	late := t.TempDir() // A poststart hook runs alongside the program.
	b.Spec.Hooks = &specs.Hooks{
		Prestart:      hook("prestart", dir), //nolint:staticcheck // Docker still uses it.
		CreateRuntime: hook("createRuntime", dir), CreateContainer: hook("createContainer", dir),
		StartContainer: hook("startContainer", "/w"), Poststart: hook("poststart", late), Poststop: hook("poststop", late),
	}
	expectOrder := func(dir, want string) {
		t.Helper()
		if got, _ := os.ReadFile(filepath.Join(dir, "order")); string(got) != want {
			t.Fatalf("so far there ran\n%swant\n%s", got, want)
		}
	}
	const atCreate = "prestart creating\ncreateRuntime creating\ncreateContainer creating\n"

	process := b.Create()
	expectOrder(dir, atCreate)
	expectOrder(late, "")
	if state := b.State(); state.Status != specs.StateCreated || state.Pid != process.PID || state.Bundle != b.Dir {
		t.Fatalf("after create, the state is %+v", state)
	}
	expectRefusal(t, b.Call("create", b.ID), "already exists")
	expectRefusal(t, b.Call("pause", b.ID), "container not running")

	b.Must("start", b.ID)
	expectOrder(late, "poststart running\n")
	process.AwaitOutput("ready")
	expectOrder(dir, atCreate+"startContainer created\nprogram\n")
	expectStatus(t, b, specs.StateRunning)
	expectRefusal(t, b.Call("start", b.ID), "running")
	expectRefusal(t, b.Call("delete", b.ID), "not stopped")
	if table := b.Must("list"); !strings.Contains(table, b.ID) || !strings.Contains(table, "running") {
		t.Errorf("list printed\n%s", table)
	}
	if pids := b.HostPIDs(); len(pids) != 3 || !slices.Contains(pids, process.PID) {
		t.Errorf("ps gave %v, want the monitor %d, the file server and the VMM", pids, process.PID)
	}

	b.Must("pause", b.ID)
	expectStatus(t, b, "paused")
	ticks, used := fixture.ReadFile(t, dir+"/ticks"), readStats(t, b).CPU.Usage.Total
	expectRefusal(t, b.Exec("true"), "paused")
	b.Must("update", "--memory", "80m", "--pids-limit", "50", b.ID)
	stats := readStats(t, b)
	if stats.Memory.Usage.Limit != 80<<20 || stats.Pids.Limit != 50 || stats.Pids.Current == 0 {
		t.Errorf("after the update, memory is %+v and pids %+v", stats.Memory.Usage, stats.Pids)
	}
	if fixture.ReadFile(t, dir+"/ticks") != ticks || stats.CPU.Usage.Total != used {
		t.Error("the program ran while it was paused")
	}
	b.Must("resume", b.ID)
	fixture.Eventually(t, "the program runs again", func() bool { return fixture.ReadFile(t, dir+"/ticks") != ticks })

	b.Must("kill", b.ID)
	expect(t, process.Wait(), fixture.Result{Stdout: "ready\n", Status: 7})
	expectStatus(t, b, specs.StateStopped)
	expectRefusal(t, b.Call("kill", b.ID, "KILL"), "container not running")
	b.Must("kill", "--all", b.ID, "9")
	expectOrder(late, "poststart running\n")
	b.Must("delete", b.ID)
	expectOrder(late, "poststart running\npoststop stopped\n")
	expectRefusal(t, b.Call("state", b.ID), "does not exist")
	b.Must("delete", "--force", b.ID)
	expectNothingLeft(t, b)
}

func TestKillEndsAPausedContainer(t *testing.T) {
	b := fixture.Idle(t)
	process := b.Start()
	b.Must("pause", b.ID)
	b.Must("kill", b.ID, "KILL")
	expect(t, process.Wait(), fixture.Result{Status: 137})
}

func TestSpecWritesABundleThatRuns(t *testing.T) {
	b := fixture.Idle(t)
	b.Must("spec")
	expectRefusal(t, b.Call("spec"), "exists")
	// That spec runs a shell on a terminal, with a read-only root.
	b.Stdin = strings.NewReader("touch /x || exit $((6 * 7))\nexit 1\n")
	if result := b.Call("run", b.ID); result.Status != 42 || !strings.Contains(result.Stdout, "Read-only file system") {
		t.Error(result)
	}
}

func TestFeaturesNamesWhatIsNotSupported(t *testing.T) {
	output := fixture.Idle(t).Must("features")
	var features struct {
		MountOptions []string
		Linux        struct{ Apparmor, Seccomp struct{ Enabled bool } }
	}
	fixture.Check(t, json.Unmarshal([]byte(output), &features))
	if !slices.Contains(features.MountOptions, "rro") || slices.Contains(features.MountOptions, "idmap") ||
		features.Linux.Apparmor.Enabled || !features.Linux.Seccomp.Enabled {
		t.Error(output)
	}
}
