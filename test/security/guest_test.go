package security

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestABadGuestFailsCreate(t *testing.T) {
	for _, c := range []struct {
		misdeed, reason string
		timesOut        bool
	}{
		{"never boots", "did not boot within", true},
		{"never says hello", "did not answer Hello|did not boot within", true},
		{"speaks another version", "speaks protocol -1", false},
		{"refuses at length", `\\x1b\[2Jno\\n.*\.\.\.`, false},
	} {
		t.Run(c.misdeed, func(t *testing.T) {
			b := doubled(t, c.misdeed)
			if c.timesOut {
				b.Env = append(b.Env, "CSBX_BOOT_TIMEOUT=1s")
			}
			expectClean := watchHost(t, b)
			expectFailure(t, b.Run(), c.reason)
			expectClean()
		})
	}
}

// provoke starts a container, and gives the double its cue.
func provoke(t *testing.T, b *fixture.Bundle) *fixture.Detached {
	t.Helper()
	container := b.Start()
	fixture.Check(t, unix.Kill(container.PID, unix.SIGUSR1))
	return container
}

func TestABadGuestLosesItsSandbox(t *testing.T) {
	for _, c := range []struct{ misdeed, reason string }{
		{"powers off", `QEMU ended \(exit status 0\)`},
		{"garbles the session", "without an exit status"},
		{"garbles a notice", "over the limit"},
		{"garbles the file stream", "the file server died"},
		{"closes the file stream", "closed its file stream"},
		{"gives no status", "without an exit status"},
		{"gives status 256", "impossible exit status"},
		{"holds output back", "0 of the 100 bytes of stdout"},
		{"floods pings", "sent a ping"},
	} {
		t.Run(c.misdeed, func(t *testing.T) {
			b := doubled(t, c.misdeed)
			expectClean := watchHost(t, b)
			result := provoke(t, b).Wait()
			if expectFailure(t, result, "^csbx: the sandbox was lost: .*"+c.reason); result.Status != statusLost {
				t.Errorf("got status %d", result.Status)
			}
			b.Must("delete", b.ID)
			expectClean()
		})
	}
}

func TestABadGuestIsBoundedAndCanBeKilled(t *testing.T) {
	for _, c := range []struct {
		misdeed string
		// statsFail is why a call fails from then on, if it fails at once.
		statsFail string
		byDelete  bool
	}{
		{misdeed: "floods streams"},
		{misdeed: "floods events", byDelete: true},
		{misdeed: "floods the console"},
		{misdeed: "sends a huge answer", statsFail: "over the limit"},
		{misdeed: "sends stray answers", statsFail: "other than an answer", byDelete: true},
		{misdeed: "falls silent"},
	} {
		t.Run(c.misdeed, func(t *testing.T) {
			b := doubled(t, c.misdeed)
			log, data := debug(b), t.TempDir()
			b.Env = append(b.Env, "CSBX_DATA_DIR="+data)
			expectClean := watchHost(t, b)
			container := provoke(t, b)
			container.AwaitOutput("done")
			if c.statsFail != "" {
				expectFailure(t, b.Call("events", "--stats", b.ID), c.statsFail)
			}
			expectBoundedMemory(t, monitor, fileServer)
			if !c.byDelete {
				b.Must("kill", b.ID, "KILL")
				b.Must("delete", b.ID)
			}
			b.Must("delete", "--force", b.ID)
			if result := container.Wait(); result.Status != statusKilled {
				t.Errorf("got %v", result)
			}
			expectClean()
			expectAtMost(t, log, 16<<10)
			expectAtMost(t, filepath.Join(data, "reports", b.ID+".jsonl"), 64<<10)
			expectAtMost(t, filepath.Join(data, "consoles", b.ID+".log"), 5<<20)
		})
	}
}

func expectAtMost(t *testing.T, path string, size int64) {
	t.Helper()
	info, err := os.Stat(path)
	if fixture.Check(t, err); info.Size() > size {
		t.Errorf("%s has %d bytes, and may have %d", path, info.Size(), size)
	}
}

func TestTheHostKeepsAWallClockThatTheGuestIgnores(t *testing.T) {
	if !fixture.Stress() {
		t.Skip("it waits out the 30 seconds of grace: run `make stress`")
	}
	b := doubled(t, "nothing")
	b.ExtendProfile("c-run", "limits.wall_clock = '1s'")
	expectFailure(t, b.Run(), "did not stop at its wall-clock limit")
	if report := b.Must("report", b.ID); !strings.Contains(report, "wall") {
		t.Errorf("the report does not name the limit: %s", report)
	}
}
