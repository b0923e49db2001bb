package fileserver

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// job is a shell command, which runs in an empty directory. $IN has its inputs, and $SIZE is their multiple.
type job struct {
	name string
	// input adds to $IN, which has the tree already. prepare runs on the host, and warm
	// where the command does. None is timed.
	input, prepare, warm, command string
	// target is the most that it should take, as a multiple of the time on the directory itself.
	target float64
	// count prints how many files or writes it is about, if not as many as the tree has.
	count string
}

const (
	untar  = "tar xf $IN/tree.tar"
	commit = "git init -q && git add . && git -c gc.auto=0 commit -qm all"
	// npm makes some thirty requests for a file, so it gets only a part of the tree.
	npmPart = "tree/*/x86_64-linux-gnu/bits"

	// The copies of the gcc image's /usr/include differ, or git would store just one.
	makeTree = `mkdir tree; for i in $(seq $SIZE); do
			cp -a "$CSBX_TEST_CACHE/roots/gcc-bookworm/usr/include" tree/$i; find tree/$i -type l -delete
			[ $i = 1 ] || find tree/$i -type f -exec truncate -s +$i {} +
		done; tar cf tree.tar tree`
	makeWheel = `info=tree-1.dist-info; mkdir $info; : >$info/RECORD
		printf 'Metadata-Version: 2.1\nName: tree\nVersion: 1\n' >$info/METADATA
		printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$info/WHEEL
		python3 -m zipfile -c tree-1-py3-none-any.whl tree $info`
	makePackage = `echo '{"name": "tree", "version": "1.0.0"}' >package.json
		tar czf tree.tgz --transform 's,^,package/,' package.json ` + npmPart
)

var jobs = []job{
	{name: "tar", command: untar, target: 8},
	{name: "cp", prepare: untar, command: "cp -a tree copy", target: 8},
	{name: "writes", command: "dd status=none if=/dev/zero of=f bs=5 count=$((20000 * SIZE))", count: "echo $((20000 * SIZE))", target: 8},
	{name: "commit", prepare: untar, command: commit, target: 3},
	{
		name: "clone", input: "mkdir repository; cd repository; " + untar + "; " + commit + "; rm -r tree",
		prepare: "cp -a $IN/repository .", command: "git clone -q repository clone", target: 5,
	},
	{name: "rm", prepare: untar, command: "rm -rf tree"},
	{name: "grep", prepare: untar, warm: "grep -rc main tree; grep -rc main tree", command: "grep -rc main tree"},
	{
		name: "pip", input: makeWheel, prepare: "mkdir tmp",
		command: "TMPDIR=$PWD/tmp python3 -m pip install -q --no-index --no-cache-dir --target site $IN/tree-1-py3-none-any.whl",
	},
	{
		name: "npm", input: makePackage, count: "find " + npmPart + " -type f | wc -l",
		command: "npm install --silent --offline --no-audit --no-update-notifier --cache cache --prefix . $IN/tree.tgz",
	},
	{name: "zlib", prepare: `cp -a "$CSBX_TEST_CACHE/src/zlib/." .`, command: "./configure && make", count: "echo 1", target: 1.2},
}

// inputs are those of one size.
type inputs struct {
	dir  string
	size int
}

func (in inputs) environment() []string {
	return []string{
		"PATH=/usr/bin:/bin", "HOME=/nonexistent", "IN=" + in.dir, fmt.Sprint("SIZE=", in.size), "CSBX_TEST_CACHE=" + os.Getenv("CSBX_TEST_CACHE"),
		"GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a", "PIP_ROOT_USER_ACTION=ignore",
	}
}

func output(b *testing.B, cmd *exec.Cmd) string {
	out, err := cmd.CombinedOutput()
	if err != nil {
		b.Fatalf("%v: %v: %s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func (in inputs) shell(b *testing.B, dir, script string) string {
	cmd := exec.Command("sh", "-ec", `cd "$0"; `+script, dir)
	cmd.Env = in.environment()
	return output(b, cmd)
}

// script prints the command's nanoseconds, and nothing else.
func (j job) script() string {
	return fmt.Sprintf(`{ %s; } >/dev/null; start=$(date +%%s%%N); { %s; } >/dev/null; echo $(($(date +%%s%%N) - start))`, cmp.Or(j.warm, ":"), j.command)
}

// onRunsc runs a script with dir as a bind mount, and the machine's own programs.
func (in inputs) onRunsc(b *testing.B, dir, script string) string {
	bundle := folder(b)
	in.shell(b, bundle, "mkdir root; ln -s usr/bin usr/lib usr/lib64 root")
	spec := specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: "root"}, Linux: &specs.Linux{},
		Process: &specs.Process{Args: []string{"sh", "-ec", script}, Env: in.environment(), Cwd: "/w"},
		Mounts:  []specs.Mount{{Type: "bind", Source: dir, Destination: "/w"}, {Type: "tmpfs", Source: "tmpfs", Destination: "/tmp"}},
	}
	for _, path := range []string{"/usr", "/etc/alternatives", "/etc/ssl", in.dir} {
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: path, Destination: path, Options: []string{"ro"}})
	}
	put(b, bundle+"/config.json", string(must(json.Marshal(spec))(b)))
	cmd := exec.Command("runsc", "--root", bundle+"/state", "--ignore-cgroups", "--network=host", "run", "--bundle", bundle, "job")
	cmd.SysProcAttr = &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	return output(b, cmd)
}

// scope ends a sample's sandbox and mounts when the sample does.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// withDirectory runs f on a fresh directory that is prepared for the job.
func (in inputs) withDirectory(b *testing.B, j job, root bool, f func(t testing.TB, dir string)) {
	s, base := &scope{TB: b}, folder(b)
	defer func() {
		for _, cleanup := range slices.Backward(s.cleanups) {
			cleanup()
		}
		check(b, os.RemoveAll(base))
	}()
	in.shell(b, base, "mkdir dir lower upper work")
	if root {
		mountAt(s, base+"/dir", "overlay", fmt.Sprintf("index=off,lowerdir=%[1]s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", base))
	}
	in.shell(b, base+"/dir", cmp.Or(j.prepare, ":"))
	f(s, base+"/dir")
}

// cpuTime is that of a process's threads.
func cpuTime(t testing.TB, pid int) (total time.Duration) {
	for _, path := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid)))(t) {
		total += time.Duration(must(strconv.Atoi(strings.Fields(get(t, path))[0]))(t))
	}
	return total
}

// samples are by the name of the measure.
type samples map[string][]float64

func (s samples) median(name string) float64 {
	sorted := slices.Sorted(slices.Values(s[name]))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// rounds is RUNS, or else fewer for jobs that take longer, which vary less.
func (in inputs) rounds(j job) int {
	switch runs, _ := strconv.Atoi(os.Getenv("RUNS")); {
	case runs > 0:
		return runs
	case in.size > 1:
		return 1
	case j.target < 3:
		return 3
	}
	return 5
}

// measure runs the job in each way, in turns, since a machine's speed drifts.
func (in inputs) measure(b *testing.B, j job, ways []string) samples {
	got := samples{}
	for round := range in.rounds(j) {
		for turn := range ways {
			way := ways[(round+turn)%len(ways)]
			in.withDirectory(b, j, way == "overlay" || way == "root", func(t testing.TB, dir string) {
				run := in.shell
				switch way {
				case "runsc":
					run = in.onRunsc
				case "bind", "root":
					s := startSandbox(t, "")
					dir = s.share(Export{Source: dir, Root: way == "root"})
					idle := cpuTime(t, s.server.process.PID())
					defer func() {
						got["cpu "+way] = append(got["cpu "+way], (cpuTime(t, s.server.process.PID())-idle).Seconds()*1000)
						got["memory "+way] = append(got["memory "+way], float64(s.peakMiB()))
					}()
				}
				got[way] = append(got[way], must(strconv.ParseFloat(run(b, dir, j.script()), 64))(b)/1e6)
			})
		}
	}
	return got
}

func verdict(value, target float64) string {
	if target == 0 {
		return ""
	}
	return fmt.Sprintf("at most %g: %s", target, map[bool]string{true: "met", false: "MISSED"}[value <= target])
}

func (in inputs) report(b *testing.B, j job) samples {
	count := must(strconv.ParseFloat(in.shell(b, in.dir, cmp.Or(j.input, ":")+"; cd $IN; "+cmp.Or(j.count, "find tree -type f | wc -l")), 64))(b)
	ways := []string{"directory", "bind", "overlay", "root"}
	if _, err := exec.LookPath("runsc"); err == nil {
		ways = append(ways, "runsc")
	}
	got := in.measure(b, j, ways)
	fmt.Printf("\n== %s, with no VM; size %d; load %s\n", j.command, in.size, strings.Fields(get(b, "/proc/loadavg"))[0])
	for _, way := range ways {
		fmt.Printf("   %-10s %8.1f ms (%.1f to %.1f, n=%d)", way, got.median(way), slices.Min(got[way]), slices.Max(got[way]), len(got[way]))
		if base := map[string]string{"bind": "directory", "root": "overlay", "runsc": "directory"}[way]; base != "" {
			ratio := got.median(way) / got.median(base)
			if fmt.Printf("  %5.1f x %s", ratio, base); way != "runsc" {
				fmt.Printf("; server %.0f ms of CPU, %.0f MiB  %s", got.median("cpu "+way), got.median("memory "+way), verdict(ratio, j.target))
			}
		}
		fmt.Println()
	}
	if got["runsc"] != nil {
		ratio := got.median("bind") / got.median("runsc")
		fmt.Printf("   -> bind / runsc %.2f  %s\n", ratio, verdict(ratio, 1))
	}
	if in.size > 1 {
		return got
	}
	in.withDirectory(b, j, false, func(t testing.TB, dir string) {
		s, counter := startCountedSandbox(t)
		dir = s.share(Export{Source: dir})
		in.shell(b, dir, cmp.Or(j.warm, ":"))
		total, byOpcode := counter.during(func() { in.shell(b, dir, j.command) })
		fmt.Printf("   -> %d round trips, %.1f for each of %.0f; by FUSE opcode %v\n", total, float64(total)/count, count, byOpcode)
	})
	return got
}

// BenchmarkJobs has the real relay and server, and this machine's kernel as the guest.
// Its parts are named like BenchmarkJobs/small/tar.
func BenchmarkJobs(b *testing.B) {
	if os.Getenv("CSBX_TEST_CACHE") == "" {
		b.Skip("CSBX_TEST_CACHE is not set: run make bench")
	}
	small := map[string]samples{}
	for _, size := range []int{1, 10} {
		b.Run(map[int]string{1: "small", 10: "large"}[size], func(b *testing.B) {
			in := inputs{dir: folder(b), size: size}
			in.shell(b, in.dir, makeTree)
			for _, j := range jobs {
				if j.name == "zlib" && size > 1 {
					continue // It has one size.
				}
				b.Run(j.name, func(b *testing.B) {
					got := in.report(b, j)
					if size == 1 {
						small[j.name] = got
					} else if small[j.name] != nil {
						for _, name := range []string{"bind", "root", "memory bind"} {
							growth := got.median(name) / float64(size) / small[j.name].median(name)
							fmt.Printf("   -> %s, for a file, large / small %.2f  %s\n", name, growth, verdict(growth, 1.3))
						}
					}
				})
			}
		})
	}
}
