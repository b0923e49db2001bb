package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// savedIdle returns a container that has been set up by one exec, and its checkpoint.
func savedIdle(b *testing.B, s subject) (bundle *fixture.Bundle, image string) {
	bundle = idle(b, s)
	bundle.Must("exec", bundle.ID, "true")
	took := milliseconds(func() { image = bundle.Checkpoint() })
	info, err := os.Stat(filepath.Join(image, fixture.CheckpointFile))
	fixture.Check(b, err)
	row("checkpoint, "+s.name, "ms", []float64{took})
	row("its file", "MiB", []float64{float64(info.Size()) / (1 << 20)})
	return bundle, image
}

// With beside, another clone runs all the while, so the checkpoint stays unpacked.
func restoreAndExec(b *testing.B, s subject, beside bool) func() float64 {
	bundle, image := savedIdle(b, s)
	if beside {
		bundle.Twin().Restore(image)
	}
	return func() float64 {
		defer bundle.Must("delete", "--force", bundle.ID)
		return milliseconds(func() {
			bundle.Restore(image)
			bundle.Must("exec", bundle.ID, "true")
		})
	}
}

func BenchmarkRestore(b *testing.B) {
	heading(b, "A restore, to the end of a first exec")
	build := csbx("under c-build", "--profile", "c-build")
	samples := inRounds(runs(11), restoreAndExec(b, csbx("no profile"), false), restoreAndExec(b, build, false), restoreAndExec(b, build, true))
	for i, name := range []string{"no profile", "under c-build", "under c-build, beside a clone"} {
		row("restore and exec, "+name, "ms", samples[i])
	}
}

// checkpointCost is that of one which leaves its container running. Sizes are in MiB.
type checkpointCost struct{ frozenMs, written, file float64 }

// diskWritesMiB is all that the host has written to its disks. A process's own count has its writes to FUSE too.
func diskWritesMiB(b *testing.B) (mib float64) {
	syscall.Sync()
	_, kib, _ := strings.Cut(fixture.ReadFile(b, "/proc/vmstat"), "\npgpgout ")
	_, err := fmt.Sscan(kib, &mib)
	fixture.Check(b, err)
	return mib / (1 << 10)
}

// measureCheckpoint saves a container that has filled some memory, and prints a line each 50 ms.
func measureCheckpoint(b *testing.B, s subject, fillMiB int) (cost checkpointCost) {
	bundle := fixture.Shell(b, fmt.Sprintf(`dd if=/bin/busybox of=/big/part bs=1M count=1 conv=sync status=none
		for n in $(seq %d); do echo /big/part; done | xargs -r cat >/big/file
		mkfifo /big/quiet; exec 3<>/big/quiet; while echo tick; do read -t 0.05 <&3; done`, fillMiB))
	bundle.Spec.Mounts = append(bundle.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/big"})
	s.apply(bundle)
	running := bundle.Start()
	defer bundle.Must("delete", "--force", bundle.ID)
	running.AwaitOutput("tick\ntick\n")
	sizeOf := func(path string) float64 {
		info, err := os.Stat(path)
		fixture.Check(b, err)
		return float64(info.Size())
	}
	before, image := diskWritesMiB(b), b.TempDir()
	saved := make(chan error, 1)
	go func() {
		saved <- bundle.Command("checkpoint", "--leave-running", "--image-path", image, bundle.ID).Run()
	}()
	// The longest silence, up to the first line after the checkpoint's end.
	for size, since, ended := sizeOf(running.StdoutPath), time.Now(), false; !ended; time.Sleep(20 * time.Millisecond) {
		if now := sizeOf(running.StdoutPath); now > size {
			cost.frozenMs = max(cost.frozenMs, time.Since(since).Seconds()*1000)
			size, since, ended = now, time.Now(), len(saved) > 0
		}
	}
	fixture.Check(b, <-saved)
	cost.written, cost.file = diskWritesMiB(b)-before, sizeOf(filepath.Join(image, fixture.CheckpointFile))/(1<<20)
	fixture.Check(b, os.RemoveAll(image))
	return cost
}

// The file has the pages that are not zeros, so its size is a lower bound for what was touched.
func BenchmarkCheckpointBytes(b *testing.B) {
	heading(b, "What a checkpoint writes, against the memory that was touched")
	for _, guest := range []struct {
		name    string
		fillMiB int
	}{{"an idle guest", 0}, {"a guest that has written 256 MiB", 256}} {
		cost := measureCheckpoint(b, csbx(""), guest.fillMiB)
		row("the checkpoint of "+guest.name, "MiB", []float64{cost.file})
		row("all that the host wrote to its disks meanwhile", "MiB", []float64{cost.written})
		row("the container is frozen", "ms", []float64{cost.frozenMs})
		atMost("written / touched", cost.written/cost.file, 1.5)
	}
}

func BenchmarkReleaseFreeze(b *testing.B) {
	heading(b, "How long a checkpoint freezes an idle container, against the last release")
	frozen := func(s subject) func() float64 { return func() float64 { return measureCheckpoint(b, s, 0).frozenMs } }
	samples, bound := inRounds(runs(1), frozen(csbx("")), frozen(released(b))), slowdown
	if fixture.OnFirecracker() {
		bound = 0.2
	}
	againstRelease("frozen", "ms", samples[0], samples[1], bound)
}
