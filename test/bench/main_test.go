// Package bench measures csbx beside runc, runsc and the floors that its VMM
// sets. Each benchmark prints a table; none of them fails for being slow.
package bench

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) {
	fixture.Main(m)
}

// runs returns how often to repeat a measure: RUNS, or the measure's default.
func runs(usual int) int {
	n, _ := strconv.Atoi(os.Getenv("RUNS"))
	return cmp.Or(max(n, 0), usual)
}

// vmm names what csbx runs on, and whether its figures are emulated.
func vmm() string {
	switch {
	case !fixture.OnFirecracker():
		return "QEMU, EMULATED"
	case fixture.InLab():
		return "Firecracker in the lab host, EMULATED"
	}
	return "Firecracker on KVM"
}

// heading starts a table, with the hardware that it comes from.
func heading(b *testing.B, title string) {
	cpu := regexp.MustCompile(`model name\s*: (.*)`).FindStringSubmatch(fixture.ReadFile(b, "/proc/cpuinfo"))
	memory := strings.Fields(fixture.ReadFile(b, "/proc/meminfo"))[1]
	kib, _ := strconv.Atoi(memory)
	fmt.Printf("\n== %s\n   %s; %d x %s, %d GiB, Linux %s; load %s\n", title, vmm(), runtime.NumCPU(), cpu[len(cpu)-1], (kib+1<<19)>>20,
		strings.TrimSpace(fixture.ReadFile(b, "/proc/sys/kernel/osrelease")), strings.Fields(fixture.ReadFile(b, "/proc/loadavg"))[0])
}

// row prints the median and the spread of samples, and returns the median.
func row(name, unit string, samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	n := len(sorted)
	median := (sorted[(n-1)/2] + sorted[n/2]) / 2
	fmt.Printf("   %-46s %9.1f %-6s (%.1f to %.1f, n=%d)\n", name, median, unit, sorted[0], sorted[n-1], n)
	return median
}

func repeat(n int, measure func() float64) (samples []float64) {
	for range n {
		samples = append(samples, measure())
	}
	return samples
}

func atMost(name string, value, target float64) {
	judge(name, value, "at most", target, value <= target)
}

func atLeast(name string, value, target float64) {
	judge(name, value, "at least", target, value >= target)
}

func judge(name string, value float64, bound string, target float64, met bool) {
	verdict := "MISSED"
	if met {
		verdict = "met"
	}
	fmt.Printf("   -> %-43s %9.2f        %s %g: %s\n", name, value, bound, target, verdict)
}

func milliseconds(action func()) float64 {
	start := time.Now()
	action()
	return time.Since(start).Seconds() * 1000
}

// subject is a runtime, set up in one way.
type subject struct {
	name  string
	apply func(*fixture.Bundle)
}

// withKernel makes csbx boot one of the kernels beside it.
func withKernel(name, file string, flags ...string) subject {
	return subject{name, func(bundle *fixture.Bundle) {
		bundle.Env = append(bundle.Env, "CSBX_KERNEL="+filepath.Join(filepath.Dir(bundle.Program), "guest", file))
		bundle.Flags = append(bundle.Flags, flags...)
	}}
}

func csbx(name string, flags ...string) subject { return withKernel(name, "vmlinux", flags...) }

// minimal returns csbx on the minimal kernel, if that has been built.
func minimal(b *testing.B, name string, flags ...string) []subject {
	if _, err := os.Stat(filepath.Join(filepath.Dir(fixture.Runtime(b)), "guest", "vmlinux-minimal")); err != nil {
		fmt.Printf("   %-46s skipped: run make kernel\n", name)
		return nil
	}
	return []subject{withKernel(name, "vmlinux-minimal", flags...)}
}

// others returns the runtimes to compare with. They run on the host's own CPU.
func others() (found []subject) {
	for _, command := range [][]string{
		{"runc"},
		// Debian's runsc takes every network namespace of a recent kernel for
		// the host's, and so will not run its own network stack there.
		{"runsc", "--network=host"},
	} {
		name := command[0]
		if path, err := exec.LookPath(name); err != nil || fixture.InLab() {
			fmt.Printf("   %-46s skipped: it is not installed, or this is the lab host\n", name)
		} else {
			found = append(found, subject{name + " (native)", func(bundle *fixture.Bundle) { bundle.Program, bundle.Flags = path, command[1:] }})
		}
	}
	return found
}

// timed wraps a shell command so that it prints its own nanoseconds, and nothing else.
func timed(command string) string {
	return fmt.Sprintf(`start=$(date +%%s%%N); { %s; } >/dev/null || exit; echo $(($(date +%%s%%N) - start))`, command)
}

// seconds reads the result of a script that ends in [timed].
func seconds(b *testing.B, result fixture.Result) float64 {
	nanoseconds, err := strconv.ParseFloat(strings.TrimSpace(result.Stdout), 64)
	if err != nil || result.Status != 0 {
		b.Fatal(result)
	}
	return nanoseconds / 1e9
}

// onHost runs a shell script, and returns its output.
func onHost(b *testing.B, script string, args ...string) string {
	output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		b.Fatalf("%s: %v: %s", script, err, output)
	}
	return string(output)
}
