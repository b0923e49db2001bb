package security

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestContainersUnderRacingVerbs(t *testing.T) {
	fixture.Runtime(t)
	total, atOnce := 6, 2
	if fixture.Stress() {
		total, atOnce = 200, 8
	}
	expectClean, root := watchHost(t), t.TempDir()
	var next atomic.Int64
	var workers sync.WaitGroup
	for range atOnce {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= total; i = int(next.Add(1)) {
				t.Run(fmt.Sprint(i), func(t *testing.T) { race(t, root, i) })
			}
		})
	}
	workers.Wait()
	expectClean()
}

// race ends a container while execs come and go. The seed decides all but the timing.
func race(t *testing.T, root string, seed int) {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	lines, status := 1+random.IntN(20_000), random.IntN(100)
	b := shell(t, fmt.Sprintf("trap 'echo bye; exit %d' TERM; seq %d; echo up; sleep 86400 & wait", status, lines))
	b.StateRoot = root
	container := b.Start()
	container.AwaitOutput("up")

	var execs []*background
	var whole []fixture.Result
	for range 3 {
		lines, status := 1+random.IntN(50_000), random.IntN(2)*42
		whole = append(whole, fixture.Result{Stdout: fixture.Seq(lines), Status: status})
		execs = append(execs, inBackground(t, b, "exec", b.ID, "sh", "-c", fmt.Sprintf("seq %d; exit %d", lines, status)))
	}
	spared := random.IntN(len(execs))
	for _, exec := range execs[:spared] {
		exec.wait()
	}
	time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)

	want := fixture.Result{Stdout: fixture.Seq(lines) + "up\n", Status: statusKilled}
	switch seed % 3 {
	case 0:
		want.Stdout, want.Status = want.Stdout+"bye\n", status
		b.Must("kill", b.ID, "TERM")
	case 1:
		b.Must("kill", b.ID, "KILL")
	case 2:
		// The kill may come too late to find a container, but both deletes must succeed.
		kill, rival := inBackground(t, b, "kill", b.ID, "KILL"), inBackground(t, b, "delete", "--force", b.ID)
		b.Must("delete", "--force", b.ID)
		if kill.wait(); rival.wait().Status != 0 {
			t.Errorf("delete: %v", rival.wait())
		}
	}
	if got := container.Wait(); got != want {
		t.Errorf("got %d bytes and %v\nwant %d bytes and status %d", len(got.Stdout), got, len(want.Stdout), want.Status)
	}
	b.Must("delete", "--force", b.ID)
	for i, exec := range execs {
		got := exec.wait()
		failed := got.Status == statusKilled || got.Status == statusLost && got.Stderr != ""
		if cutOff := i >= spared && failed && strings.HasPrefix(whole[i].Stdout, got.Stdout); got != whole[i] && !cutOff {
			t.Errorf("exec %d: got status %d, %d bytes and %q; want status %d and %d bytes",
				i, got.Status, len(got.Stdout), got.Stderr, whole[i].Status, len(whole[i].Stdout))
		}
	}
	if _, err := os.Stat(filepath.Join(root, b.ID)); err == nil || len(cgroupsNamed(b.ID)) > 0 {
		t.Errorf("left behind: state (%v) or the cgroups %v", err, cgroupsNamed(b.ID))
	}
}

func TestManyExecsDoNotTakeTheVMsMemory(t *testing.T) {
	const execs = 40
	b := doubled(t, "nothing")
	expectClean := watchHost(t, b)
	b.Start()
	before := hostLimits(b.ID)["memory"]
	for range execs {
		b.Detach("exec", "--detach", b.ID, "sleep", "86400")
	}
	each, err := strconv.ParseInt(strings.TrimSuffix(statusOf(proc(find(t, standIn), "status"))["RssAnon"], " kB"), 10, 64)
	fixture.Check(t, err)
	// The helpers' own allowance covers the first few.
	grown := (hostLimits(b.ID)["memory"] - before) >> 10
	if t.Logf("a stand-in has %d KiB, and the limit grew by %d KiB", each, grown); grown < each*execs/2 {
		t.Error("the limit has no room for the stand-ins")
	}
	b.Must("delete", "--force", b.ID)
	expectClean()
}

func TestASandboxRefusesOneProcessTooMany(t *testing.T) {
	if !fixture.Stress() {
		t.Skip("it starts 256 processes: run `make stress`")
	}
	b := fixture.Shell(t, idle)
	expectClean := watchHost(t, b)
	b.Start()
	var last *fixture.Detached
	for range protocol.MaxProcesses - 1 {
		last = b.Detach("exec", "--detach", b.ID, "sleep", "86400")
	}
	expectFailure(t, b.Exec("true"), "already has 256 containers and execs")
	fixture.Check(t, unix.Kill(last.PID, unix.SIGTERM))
	last.Wait()
	fixture.Eventually(t, "there is room again", func() bool { return b.Exec("true").Status == 0 })
	b.Must("delete", "--force", b.ID)
	expectClean()
}

func TestLargeStreamsArriveWholeInBoundedMemory(t *testing.T) {
	size := int64(32 << 20)
	if fixture.Stress() {
		size = 1 << 30
	}
	b := shell(t, "exec cat")
	b.Save()
	echo(t, b.Command("run", b.ID), size, 0, func() {
		echo(t, b.Command("exec", b.ID, "cat"), size, time.Second, func() { expectBoundedMemory(t, monitor, standIn) })
	})
}

// counter counts the bytes that are written to it.
type counter struct{ atomic.Int64 }

func (c *counter) Write(p []byte) (int, error) {
	c.Add(int64(len(p)))
	return len(p), nil
}

// echo sends size bytes through a cat, and stalls its reading now and then. It
// calls meanwhile when all are back, and the cat still runs.
func echo(t *testing.T, cat *exec.Cmd, size int64, stall time.Duration, meanwhile func()) {
	// maxInFlight is above the sum of the pipes, sockets and windows on the way.
	const chunk, maxInFlight = 64 << 10, 8 << 20
	var stderr bytes.Buffer
	cat.Stderr = &stderr
	stdin, inErr := cat.StdinPipe()
	stdout, outErr := cat.StdoutPipe()
	fixture.Check(t, errors.Join(inErr, outErr, cat.Start()))
	var sent counter
	go func() { _, _ = io.CopyN(io.MultiWriter(stdin, &sent), rand.NewChaCha8([32]byte{}), size) }()

	source, got, want := rand.NewChaCha8([32]byte{}), make([]byte, chunk), make([]byte, chunk)
	for offset := int64(0); offset < size; offset += chunk {
		if offset%(size/4) == chunk {
			time.Sleep(stall)
		}
		if ahead := sent.Load() - offset; ahead > maxInFlight {
			t.Fatalf("the writer is %d bytes ahead of the reader", ahead)
		}
		_, _ = source.Read(want) // It cannot fail.
		if _, err := io.ReadFull(stdout, got); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the output differs after %d bytes (%v): %s", offset, err, &stderr)
		}
	}
	meanwhile()
	stdin.Close()
	rest, err := io.ReadAll(stdout)
	if err := errors.Join(err, cat.Wait()); err != nil || len(rest) > 0 {
		t.Errorf("got %v and %d more bytes: %s", err, len(rest), &stderr)
	}
}

func TestAContainerEndsWhateverItsExecsLeave(t *testing.T) {
	b := shell(t, "trap 'exit 7' TERM; echo up; sleep 86400 & wait")
	b.Bind(built(t, "probe"), "/probe", "ro")
	container := b.Start()
	container.AwaitOutput("up")
	b.Must("exec", b.ID, "/probe", "/bin/sleep", "86400")
	b.Must("kill", b.ID, "TERM")
	if got := container.Wait(); got.Status != 7 {
		t.Errorf("got %v", got)
	}
}
