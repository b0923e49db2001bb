package outside

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/known"
)

// places are the folders under test. The file server treats a root and a bind mount differently.
var places = []string{"root", "bind"}

// useOwnDisk puts the test's temporary folders on a small ext4 file system, so
// that no suite can fill the machine's. It must come before the first of them.
func useOwnDisk(t *testing.T) {
	t.Helper()
	dir, err := os.MkdirTemp("", "csbx-disk-")
	fixture.Check(t, err)
	t.Cleanup(func() { fixture.Check(t, os.Remove(dir)) })
	const script = `trap 'rm -f "$1.img"' EXIT; mkfs.ext4 -q "$1.img" 2G; mount -o loop "$1.img" "$1"`
	fixture.OnHost(t, "sh", "-ec", script, "sh", dir)
	t.Cleanup(func() { fixture.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	t.Setenv("TMPDIR", dir)
}

// start starts an idle container that has the places, the crates' programs and testdata at its top.
func start(t *testing.T, runtime string) *fixture.Bundle {
	t.Helper()
	// The shell reaps what the stressors leave.
	b := fixture.New(t, "stress-bookworm", "bash", "-c", "sleep 1d & wait")
	b.Program = runtime
	limits := b.Spec.Linux.Resources
	limits.Memory = &specs.LinuxMemory{Limit: new(int64(1 << 30))}
	limits.Pids = &specs.LinuxPids{Limit: new(int64(4096))}
	b.Volume("/bind")
	fixture.Check(t, os.Chmod(filepath.Join(b.Rootfs, "root"), 0o777))
	testdata, err := filepath.Abs("testdata")
	fixture.Check(t, err)
	b.Bind(testdata, "/testdata", "ro")
	for _, crate := range []string{"pjdfstest", "fsx"} {
		b.Bind(filepath.Join(suite(t, crate), "bin", crate), "/"+crate, "ro")
	}
	b.Start()
	return b
}

// A test's line is followed by indented ones that say why it did not pass.
var pjdfstestResult = regexp.MustCompile(`(?m)^(\w+::\S+) +(ok|FAILED|skipped)\n(?:\t.*\n)*`)

func pjdfstest(t *testing.T, b *fixture.Bundle, place string) map[string]known.Outcome {
	t.Helper()
	result := b.In(t).Exec("/pjdfstest -c /testdata/pjdfstest.toml --secondary-fs /dev/shm -p /" + place)
	outcomes := map[string]known.Outcome{}
	for _, match := range pjdfstestResult.FindAllStringSubmatch(result.Stdout, -1) {
		outcomes[match[1]] = known.Outcome{Passed: match[2] == "ok", Output: match[0]}
	}
	if !strings.HasSuffix(result.Stdout, fmt.Sprintf(", %d total\n", len(outcomes))) {
		t.Fatalf("%s: read %d results, which is not pjdfstest's total: %v", b.Program, len(outcomes), result)
	}
	return outcomes
}

func TestPjdfstest(t *testing.T) {
	onRunc, onCSBX := startBoth(t)
	for _, place := range places {
		t.Run(place, func(t *testing.T) {
			want, got := pjdfstest(t, onRunc, place), pjdfstest(t, onCSBX, place)
			names := slices.Sorted(maps.Keys(want))
			pjdfstestDifferences.MustBeAmong(t, names)
			score := known.NewScore(t, pjdfstestDifferences)
			for _, name := range names {
				score.Compare(t, name, want[name], func() known.Outcome { return got[name] })
			}
		})
	}
}

// TestTheLimitOnLinks stands in for pjdfstest's link_count_max, which skips itself on FUSE.
func TestTheLimitOnLinks(t *testing.T) {
	const ext4Limit = 65000
	useOwnDisk(t)
	b := fixture.Shell(t, "cd /w; ln 1 last && stat -c %h 1; ln 1 beyond")
	dir := b.Volume("/w")
	fixture.WriteFile(t, dir+"/1", "", 0o644)
	for n := 2; n < ext4Limit; n++ {
		fixture.Check(t, os.Link(dir+"/1", fmt.Sprintf("%s/%d", dir, n)))
	}
	if got := b.Run(); got.Stdout != fmt.Sprintln(ext4Limit) || !strings.Contains(got.Stderr, "Too many links") {
		t.Error(got)
	}
}

func startBoth(t *testing.T) (onRunc, onCSBX *fixture.Bundle) {
	t.Helper()
	runc := runc(t)
	useOwnDisk(t)
	return start(t, runc), start(t, fixture.Runtime(t))
}

func TestFsx(t *testing.T) {
	onRunc, onCSBX := startBoth(t)
	for _, place := range places {
		t.Run(place, func(t *testing.T) {
			for seed := range 2 {
				script := fmt.Sprintf("cd /%s && /fsx -f /testdata/fsx.toml -N 1000 -S %d file && sha256sum file", place, seed)
				// fsx checks what it reads. The sum shows that both did the same.
				if want, got := onRunc.In(t).Output(script), onCSBX.In(t).Output(script); got != want {
					t.Errorf("seed %d: csbx gives %q, and runc %q", seed, got, want)
				}
			}
		})
	}
}

func TestStressNG(t *testing.T) {
	onRunc, onCSBX := startBoth(t)
	_, list, _ := strings.Cut(onRunc.Output("stress-ng --class 'filesystem?' 2>&1"), "stressors:")
	names := strings.Fields(list)
	stressLeftOut.MustBeAmong(t, names)
	stressDifferences.MustBeAmong(t, names)
	score := known.NewScore(t, stressDifferences)
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			if reason := stressLeftOut.Reason(name); reason != "" {
				t.Skipf("left out, since %s", reason)
			}
			score.Compare(t, name, stress(onRunc.In(t), name), func() known.Outcome { return stress(onCSBX.In(t), name) })
		})
	}
}

// stress runs two workers of a stressor in the bind mount.
func stress(b *fixture.Bundle, name string) known.Outcome {
	const sizes = "--copy-file-bytes 128m --fallocate-bytes 32m --fiemap-bytes 32m --hdd-bytes 32m --iomix-bytes 32m --sync-file-bytes 32m"
	result := b.Exec(fmt.Sprintf("cd /bind && stress-ng --%s 2 --timeout 2 --verify --metrics-brief %s 2>&1", name, sizes))
	// A stressor that finds a feature missing says so, and stress-ng still exits with 0.
	return known.Outcome{Passed: result.Status == 0 && !strings.Contains(result.Stdout, "skip"), Output: result.String()}
}
