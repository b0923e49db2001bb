package security

import (
	"cmp"
	"errors"
	"hash/fnv"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// hangPatience tells a hang from slowness, and is below the 3 minutes after which
// the runtime itself gives up on a guest.
func hangPatience() time.Duration {
	if fixture.InLab() {
		return fixture.Patience
	}
	return 2 * time.Minute
}

// expectSoonNone waits until there is nothing to complain of.
func expectSoonNone(t *testing.T, complaints func() []string) {
	t.Helper()
	for deadline := time.Now().Add(hangPatience()); ; time.Sleep(20 * time.Millisecond) {
		if left := complaints(); len(left) == 0 {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("left behind:\n%s", strings.Join(left, "\n"))
		}
	}
}

// seeded returns a test's own random numbers. CSBX_TEST_SEED chooses others.
func seeded(t *testing.T) *rand.Rand {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("CSBX_TEST_SEED"), "1"), 10, 64)
	fixture.Check(t, err)
	name := fnv.New64()
	name.Write([]byte(t.Name()))
	return rand.New(rand.NewPCG(seed, name.Sum64()))
}

// moments spreads random times over a duration, and more thickly over its start,
// where a subcommand does much before it waits for the guest.
func moments(random *rand.Rand, count int, duration time.Duration) (times []time.Duration) {
	for n := range count {
		share := (float64(n) + random.Float64()) / float64(count)
		times = append(times, time.Duration(share*share*float64(duration)))
	}
	return times
}

// piped is a call of the runtime whose output goes to a pipe, as a script's or an
// engine's does. Such a caller waits for as long as any process holds the pipe.
type piped struct {
	t       *testing.T
	process *os.Process
	// exited is closed before status is read, and released before output is.
	exited, released chan struct{}
	status           int
	output           []byte
}

func startPiped(t *testing.T, b *fixture.Bundle, args ...string) *piped {
	t.Helper()
	reader, writer, err := os.Pipe()
	fixture.Check(t, err)
	defer writer.Close()
	cmd := b.Command(args...)
	cmd.Stdout, cmd.Stderr = writer, writer
	fixture.Check(t, cmd.Start())
	p := &piped{t: t, process: cmd.Process, exited: make(chan struct{}), released: make(chan struct{})}
	t.Cleanup(func() { p.signal(unix.SIGKILL) })
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // The status says it all.
		p.status = cmd.ProcessState.ExitCode()
	}()
	go func() {
		defer close(p.released)
		defer reader.Close()
		p.output, _ = io.ReadAll(reader) // A pipe only ends.
	}()
	return p
}

func (p *piped) signal(signal syscall.Signal) {
	if err := p.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Error(err)
	}
}

// signalAfter signals the call, unless it has ended by then.
func (p *piped) signalAfter(delay time.Duration, signal syscall.Signal) {
	select {
	case <-p.exited:
	case <-time.After(delay):
		p.t.Logf("%s after %v", unix.SignalName(signal), delay)
		p.signal(signal)
	}
}

func (p *piped) await(event <-chan struct{}, otherwise string) {
	p.t.Helper()
	select {
	case <-event:
	case <-time.After(hangPatience()):
		p.t.Fatalf("%s, with these processes:\n%s", otherwise, strings.Join(processes(), "\n"))
	}
}

func (p *piped) awaitExit()    { p.t.Helper(); p.await(p.exited, "the subcommand hangs") }
func (p *piped) awaitRelease() { p.t.Helper(); p.await(p.released, "its output is still held open") }

// promptly runs a subcommand that must succeed, and must not wait for another.
func promptly(t *testing.T, b *fixture.Bundle, args ...string) string {
	t.Helper()
	call := startPiped(t, b, args...)
	call.awaitExit()
	if call.awaitRelease(); call.status != 0 {
		t.Fatalf("%q: status %d: %s", args, call.status, call.output)
	}
	return string(call.output)
}

// temporaryFiles lists all below a TMPDIR, and the drafts below other directories.
func temporaryFiles(tmp string, others ...string) (found []string) {
	draft := regexp.MustCompile(`^\.|draft|\.tmp`)
	for _, dir := range append(others, tmp) {
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && path != dir && (dir == tmp || draft.MatchString(entry.Name())) {
				found = append(found, "temporary file "+path)
			}
			return nil // Files come and go.
		})
	}
	return found
}

// subcommands lists those that --help does.
func subcommands(t *testing.T) (names []string) {
	_, listed, _ := strings.Cut(fixture.OnHost(t, fixture.Runtime(t), "--help"), "COMMANDS:\n")
	listed, _, _ = strings.Cut(listed, "\n\n")
	for line := range strings.Lines(listed) {
		names = append(names, strings.TrimSuffix(strings.Fields(line)[0], ","))
	}
	return names
}

func TestEverySubcommandHasATargetForKills(t *testing.T) {
	covered := map[string]bool{}
	for _, target := range targets {
		covered[strings.Fields(target.name)[0]] = true
	}
	if got, want := slices.Sorted(maps.Keys(covered)), slices.Sorted(slices.Values(subcommands(t))); !slices.Equal(got, want) {
		t.Errorf("targets has %q\nthe subcommands are %q", got, want)
	}
}

// measure runs a target undisturbed, and returns how long that takes.
func (s *testbed) measure(target target) (took time.Duration) {
	if target.duration > 0 {
		return target.duration
	}
	templates := func() []string {
		dirs, _ := filepath.Glob(fixture.DataDir() + "/templates/*/state") // The pattern is well formed.
		return dirs
	}
	// A run that had a template to make does not count.
	for range 2 {
		round := target.prepare(s)
		began, before := time.Now(), templates()
		call := startPiped(s.t, round.b, round.args...)
		call.awaitExit()
		took = time.Since(began)
		if s.conclude(round, call); call.status != 0 {
			s.t.Fatalf("status %d: %s", call.status, call.output)
		}
		if slices.Equal(templates(), before) {
			break
		}
	}
	return took
}

// A subcommand on a container of its own is also suspended, and that container deleted by force.
func TestAKillOfAnySubcommandAtAnyMomentLeavesNothing(t *testing.T) {
	shared := newTestbed(t)
	for _, target := range targets {
		// The targets share a container, so a failure would spread.
		if !t.Run(target.name, func(t *testing.T) {
			s, random, kills := shared.in(t), seeded(t), target.kills
			if fixture.Stress() {
				kills *= 10
			}
			expectAsBefore, first := s.watch(), random.IntN(6)
			for n, moment := range moments(random, kills, s.measure(target)) {
				round := target.prepare(s)
				call := startPiped(t, round.b, round.args...)
				signals := []syscall.Signal{unix.SIGKILL, unix.SIGTERM}
				if round.disposable {
					signals = append(signals, unix.SIGSTOP)
				}
				signal := signals[(first+n)%len(signals)]
				if call.signalAfter(moment, signal); signal == unix.SIGSTOP {
					forceDelete(t, round.b, call)
					call.signal(unix.SIGCONT)
					round.then = func() { forceDelete(t, round.b, call) } // It may only now make its container.
				}
				call.awaitExit()
				s.conclude(round, call)
			}
			expectAsBefore()
		}) {
			return
		}
	}
	// A checkpoint needs the guest to have nothing of any other subcommand.
	promptly(t, shared.owner, "checkpoint", "--image-path", t.TempDir(), shared.owner.ID)
	shared.expectNothingLeft()
}

func TestATerminatedExecLeavesNothingAsUnderRunc(t *testing.T) {
	for _, program := range []string{"runc", fixture.Runtime(t)} {
		t.Run(filepath.Base(program), func(t *testing.T) {
			path, err := exec.LookPath(program)
			if err != nil {
				t.Skip(err)
			}
			b := shell(t, idle)
			b.Program = path
			b.Start()
			before := holdings(t, b)
			var calls []*piped
			for _, moment := range moments(seeded(t), 30, 150*time.Millisecond) {
				call := startPiped(t, b, "exec", b.ID, "true")
				call.signalAfter(moment, unix.SIGTERM)
				call.awaitExit()
				calls = append(calls, call)
			}
			for _, call := range calls {
				call.awaitRelease()
			}
			promptly(t, b, "exec", b.ID, "true")
			expectSoonNone(t, func() []string { return heldBeyond(t, before, b) })
		})
	}
}

// An exec that was frozen as it started would keep the guest from being saved.
func TestAPauseLeavesNoExecHalfStarted(t *testing.T) {
	b := shell(t, idle)
	b.Start()
	promptly(t, b, "exec", b.ID, "true") // The first is slower.
	began := time.Now()
	promptly(t, b, "exec", b.ID, "true")
	took := time.Since(began)
	for _, delay := range []time.Duration{took / 4, took / 2} {
		call := startPiped(t, b, "exec", b.ID, "true")
		time.Sleep(delay)
		promptly(t, b, "pause", b.ID)
		call.signal(unix.SIGKILL)
		saving := startPiped(t, b, "checkpoint", "--leave-running", "--image-path", t.TempDir(), b.ID)
		saving.awaitExit()
		// An exec that has started outlives its caller.
		if saving.awaitRelease(); saving.status != 0 && !strings.Contains(string(saving.output), "an exec or a sidecar is running") {
			t.Fatalf("checkpoint: %s", saving.output)
		}
		promptly(t, b, "resume", b.ID)
		call.awaitRelease()
	}
}
