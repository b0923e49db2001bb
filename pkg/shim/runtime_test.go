package shim

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

// scripted returns a container whose runtime is a script, which runs in the
// bundle. Its events stay in the queue.
func scripted(t *testing.T, script string) *container {
	t.Helper()
	bundle := t.TempDir()
	r := runtime{Command: "/bin/sh", Flags: []string{"-c", `cd "$0"; ` + script, bundle}, bundle: bundle}
	client := r.client()
	client.Log, client.LogFormat = "", ""
	init := process.New("id", client, stdio.Stdio{})
	return &container{
		id: "id", init: init, first: track(init, stdio.Stdio{}), runtime: r,
		events: &eventQueue{pending: make(chan func(), 16)}, ending: make(chan struct{}),
	}
}

func fifoIn(t *testing.T, dir, name string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	check(t, unix.Mkfifo(path, 0o600))
	return path
}

func TestKillGoesByTheCode(t *testing.T) {
	for line, gone := range map[string]bool{
		`{"level":"error","msg":"new words","code":"not-running"}`: true,
		`{"level":"error","msg":"new words","code":"not-exist"}`:   true,
		`{"level":"error","msg":"the socket does not exist"}`:      false,
	} {
		err := scripted(t, "echo '"+line+"' >&2; exit 1").kill(t.Context(), 15, false)
		if err == nil || errdefs.IsNotFound(err) != gone {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestAVerbThatHangsHoldsUpNeitherStateNorKill(t *testing.T) {
	c := scripted(t, `case "$*" in *kill*) ;; *) read -r _ <held; exit 0; esac`)
	held := fifoIn(t, c.runtime.bundle, "held")
	started := make(chan error)
	go func() { started <- c.start(t.Context()) }()
	release, err := os.OpenFile(held, os.O_WRONLY, 0) // This waits for the verb.
	check(t, err)
	during := c.describe(c.first, "").Status
	if err := c.kill(t.Context(), 9, false); err != nil {
		t.Error(err)
	}
	release.Close()
	check(t, <-started)
	got := []task.Status{during, c.describe(c.first, "").Status}
	if want := []task.Status{task.Status_CREATED, task.Status_RUNNING}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestABrokenOOMStreamLosesAndRepeatsNothing(t *testing.T) {
	c := scripted(t, `oom() { echo '{"type":"oom"}'; }; oom; mkdir tried 2>/dev/null && kill -KILL $$; oom; oom`)
	c.forwardOOMs(context.Background())
	if n := len(c.events.pending); n != 3 {
		t.Errorf("%d events, want 3", n)
	}
}

func TestAVerbOutlivesTheThreadThatAskedForIt(t *testing.T) {
	monitor := newReapingMonitor()
	cmd := exec.Command("cat")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	input, err := cmd.StdinPipe()
	check(t, err)
	if err := thread.Dispose(func() error {
		exits, err := monitor.StartLocked(cmd)
		monitor.Unsubscribe(exits)
		return err
	}); err != nil {
		t.Fatal(err)
	}
	input.Close()
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}
