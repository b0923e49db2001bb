package bench

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// runTrue returns a measure of `run true`, after one run to fill the caches.
func runTrue(b *testing.B, s subject) func() float64 {
	bundle := fixture.New(b, fixture.Busybox, "true")
	s.apply(bundle)
	bundle.Save()
	bundle.Must("run", bundle.ID)
	return func() float64 { return milliseconds(func() { bundle.Must("run", bundle.ID) }) }
}

// bareBoot returns a measure of the same VM booting to an init that only
// reboots. The runtime reports that as a guest that did not boot.
func bareBoot(b *testing.B) func() float64 {
	dir := b.TempDir()
	fixture.WriteFile(b, dir+"/init.c", "#include <sys/reboot.h>\nint main(void) { return reboot(RB_AUTOBOOT); }\n", 0o644)
	onHost(b, `cd "$1"; gcc -static -o init init.c; echo init | busybox cpio -o -H newc >initramfs; echo "initramfs = '$1/initramfs'" >config.toml`, dir)
	bundle := fixture.New(b, fixture.Busybox, "true")
	csbx("", "--warm-start=false", "--config", dir+"/config.toml").apply(bundle)
	bundle.Save()
	return func() float64 {
		return milliseconds(func() {
			if result := bundle.Call("run", bundle.ID); !strings.Contains(result.Stderr, "Restarting system") {
				b.Fatal(result)
			}
		})
	}
}

func BenchmarkStart(b *testing.B) {
	heading(b, "Start to exit of `true`")
	names := []string{"csbx, warm", "csbx, cold", "the VMM alone, booting to an empty init", "csbx, warm, under c-build"}
	measures := []func() float64{
		runTrue(b, csbx("")), runTrue(b, csbx("", "--warm-start=false")), bareBoot(b), runTrue(b, csbx("", "--profile", "c-build")),
	}
	// Taking turns spreads the host's moods over all of them.
	samples := make([][]float64, len(measures))
	for range runs(7) {
		for i, measure := range measures {
			samples[i] = append(samples[i], measure())
		}
	}
	var medians []float64
	for i, name := range names {
		medians = append(medians, row(name, "ms", samples[i]))
	}
	for _, s := range slices.Concat(
		minimal(b, "csbx, warm, minimal kernel"), minimal(b, "csbx, cold, minimal kernel", "--warm-start=false"), others(),
	) {
		row(s.name, "ms", repeat(runs(5), runTrue(b, s)))
	}
	warm, cold, floor, confined := medians[0], medians[1], medians[2], medians[3]
	if fixture.OnFirecracker() {
		atMost("warm / the VMM alone", warm/floor, 0.6)
	} else {
		atMost("warm / cold", warm/cold, 0.22)
		atMost("warm / the VMM alone", warm/floor, 0.45)
	}
	atMost("under c-build / warm", confined/warm, 1.15)

	// The counts are of a whole machine, and only the lab host runs no other VM.
	if fixture.InLab() {
		var faults []float64
		for i, name := range names {
			faults = append(faults, exitRows(b, name, measures[i]))
		}
		atMost("page-fault exits of a warm start", faults[0], 5000)
	}
}

func BenchmarkPhases(b *testing.B) {
	heading(b, "The phases of a warm start: the time until each, from the one before")
	log := b.TempDir() + "/log"
	measure := runTrue(b, csbx("", "--debug", "--log", log, "--log-format", "json"))
	var order []string
	samples := map[string][]float64{}
	for range runs(7) {
		fixture.WriteFile(b, log, "", 0o644)
		last := time.Now()
		note := func(phase string, at time.Time) {
			if samples[phase] == nil {
				order = append(order, phase)
			}
			samples[phase], last = append(samples[phase], at.Sub(last).Seconds()*1000), at
		}
		measure()
		end := time.Now()
		for line := range strings.Lines(fixture.ReadFile(b, log)) {
			var entry struct {
				Msg  string
				Time time.Time
			}
			fixture.Check(b, json.Unmarshal([]byte(line), &entry))
			if phase, ok := strings.CutPrefix(entry.Msg, "phase: "); ok {
				note(phase, entry.Time)
			}
		}
		note("sandbox removed", end)
	}
	for _, phase := range order {
		row(phase, "ms", samples[phase])
	}
}

func idle(b *testing.B, s subject) *fixture.Bundle {
	bundle := fixture.Idle(b)
	s.apply(bundle)
	bundle.Start()
	return bundle
}

func BenchmarkExec(b *testing.B) {
	heading(b, "exec of `true`")
	for _, s := range append([]subject{csbx("csbx")}, others()...) {
		bundle := idle(b, s)
		row(s.name, "ms", repeat(runs(9), func() float64 { return milliseconds(func() { bundle.Must("exec", bundle.ID, "/bin/true") }) }))
		// runsc's delete waits until its orphans have been reaped, which falls to this process.
		for _, pid := range strings.Fields(onHost(b, `pgrep -P $PPID -f '^runsc-gofer' || true`)) {
			gofer, _ := strconv.Atoi(pid)
			go syscall.Wait4(gofer, nil, 0, nil) //nolint:errcheck // Only its end matters.
		}
	}
}

func BenchmarkLoad(b *testing.B) {
	const sandboxes = 40
	heading(b, "A warm start beside idle sandboxes")
	measure := runTrue(b, csbx(""))
	alone := row("with none", "ms", repeat(runs(7), measure))
	for range sandboxes {
		idle(b, csbx(""))
	}
	atMost("with 40 / with none", row("with 40", "ms", repeat(runs(7), measure))/alone, 1.3)
}
