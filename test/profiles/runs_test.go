package profiles

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// runResult is the JSON of --report, and of each of a report's runs.
type runResult struct {
	report
	Run             int
	Command, Signal string
}

type reportWithRuns struct {
	report
	Runs []runResult
}

func runsOf(t *testing.T, b *fixture.Bundle) reportWithRuns {
	t.Helper()
	return fixture.Decode[reportWithRuns](t, b.Must("report", b.ID))
}

func lastRun(t *testing.T, b *fixture.Bundle) runResult {
	t.Helper()
	runs := runsOf(t, b).Runs
	return runs[len(runs)-1]
}

func readResult(t *testing.T, path string) (r runResult) {
	t.Helper()
	if text := fixture.ReadFile(t, path); json.Unmarshal([]byte(text), &r) != nil {
		t.Errorf("the result is %q", text)
	}
	return r
}

// judge is a long-lived sandbox, with testdata/entry.c as /judge/entry. All
// users may write in /judge, which is dir on the host.
type judge struct {
	*fixture.Bundle
	dir       string
	container *fixture.Detached
}

func startJudge(t *testing.T, b *fixture.Bundle) judge {
	j := judge{Bundle: b, dir: b.Volume("/judge")}
	fixture.OnHost(t, "gcc", "-g", "-static", "-o", j.dir+"/entry", "testdata/entry.c")
	j.container = b.Start()
	return j
}

// judged is how a run ended, as its caller sees it.
type judged struct {
	fixture.Result
	result runResult
}

// The ways in which a judge starts a run.
const (
	byExec   = "exec"
	byRun    = "run"
	byScript = "script"
)

// submit runs the entry with "3 4" as its input.
func (j judge) submit(t *testing.T, by, user, limits string, args ...string) judged {
	name := fmt.Sprintf("/result-%d", rand.Int64())
	flags, entry := strings.Fields(limits), append([]string{"/judge/entry"}, args...)
	inside := slices.Concat([]string{"/.csbx/run", "--report", "/judge" + name}, flags, entry)
	cmd := j.Command(slices.Concat([]string{"exec", "--user", user}, map[string][]string{
		byExec:   slices.Concat([]string{"--report", j.dir + name}, flags, []string{j.ID}, entry),
		byRun:    slices.Concat([]string{j.ID}, inside),
		byScript: slices.Concat([]string{j.ID, "sh", "-c", `"$@"; exit $?`, "sh"}, inside),
	}[by])...)
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("3 4\n"), &stdout, &stderr
	_ = cmd.Run() // The status tells.
	got := fixture.Result{Stdout: stdout.String(), Stderr: stderr.String(), Status: cmd.ProcessState.ExitCode()}
	return judged{got, readResult(t, j.dir+name)}
}

// entries counts the processes of the entry that are alive.
func (j judge) entries(t *testing.T) string {
	return strings.TrimSpace(j.In(t).Exec(`cat /proc/[0-9]*/stat 2>/dev/null | grep -c '(entry) [^Z]'`).Stdout)
}

func csbxLines(stderr string) (lines []string) {
	for line := range strings.Lines(stderr) {
		if verdict, ok := strings.CutPrefix(line, "csbx: "); ok {
			lines = append(lines, strings.TrimSuffix(verdict, "\n"))
		}
	}
	return lines
}

// roomy are limits that no honest entry meets, even on a loaded emulator.
const roomy = "--cpu-time 25s --wall-clock 9m --memory 48m --output 1m "

type submission struct {
	way, limits   string
	status        int
	cause, signal string
	// holds checks what is this entry's own.
	holds func(judged) bool
}

const mebibyte = 1 << 20

var submissions = []submission{
	{"correct", "", 0, "", "", func(j judged) bool { return j.Stdout == "7\n" && j.result.PeakMemoryBytes < 16*mebibyte }},
	{"return", "", 139, "", "", nil},
	{"loop", "--cpu-time 750ms", 137, "cpu-time-limit", "SIGKILL", func(j judged) bool { return j.result.CPUSeconds >= 0.75 }},
	{"sleep", "--wall-clock 2500ms", 137, "wall-clock-limit", "SIGKILL", func(j judged) bool {
		// In the lab host, the program's start alone can take that long.
		return j.result.WallSeconds >= 2.5 && (j.result.CPUSeconds < j.result.WallSeconds/2 || fixture.InLab())
	}},
	{"print", "--output 6000", 137, "output-limit", "SIGKILL", func(j judged) bool { return j.Stdout == strings.Repeat("again\n", 1000) }},
	{"hog", "--memory 20m", 137, "oom", "SIGKILL", func(j judged) bool {
		return j.result.PeakMemoryBytes >= 19*mebibyte && j.result.PeakMemoryBytes <= 21*mebibyte
	}},
	{"fork", "", 159, "denied-syscall", "SIGSYS", nil},
	{"null", "", 139, "crash", "SIGSEGV", func(j judged) bool { return strings.Contains(j.result.Verdict, "(a null pointer) in main at ") }},
}

func (s submission) check(got judged) bool {
	r, wantEvents, wantLines := got.result, 0, []string(nil)
	if s.cause != "" {
		wantEvents, wantLines = 1, []string{r.Verdict}
	}
	return got.Status == s.status && r.ExitStatus == s.status && r.Cause == s.cause && r.Signal == s.signal &&
		(r.Outcome == "stopped") == (s.cause != "" && s.cause != "crash") && r.Command == "/judge/entry" &&
		len(r.Events) == wantEvents && slices.Equal(csbxLines(got.Stderr), wantLines) &&
		r.PeakMemoryBytes > 0 && (s.holds == nil || s.holds(got))
}

func (j judge) judgesAll(t *testing.T) {
	var mu sync.Mutex
	results := map[int]runResult{}
	var jobs []func()
	for i, s := range submissions {
		ways := [][2]string{[][2]string{{byRun, "0"}, {byScript, "1000"}}[i%2], {byExec, []string{"1000", "0"}[i%2]}}
		if s.way == "fork" {
			ways = ways[:1] // An exec has the container's filter.
		}
		for _, way := range ways {
			jobs = append(jobs, func() {
				got := j.submit(t, way[0], way[1], roomy+s.limits, s.way)
				if !s.check(got) {
					t.Errorf("%s, by %s as %s: %.400v\n%+v", s.way, way[0], way[1], got.Result, got.result)
				}
				mu.Lock()
				defer mu.Unlock()
				results[got.result.Run] = got.result
			})
		}
	}
	rand.Shuffle(len(jobs), func(a, b int) { jobs[a], jobs[b] = jobs[b], jobs[a] })
	var running sync.WaitGroup
	slots := make(chan struct{}, 4)
	for _, job := range jobs {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			job()
		})
	}
	running.Wait()

	whole := runsOf(t, j.Bundle)
	if !slices.IsSortedFunc(whole.Runs, func(a, b runResult) int { return a.Run - b.Run }) || len(results) != len(jobs) {
		t.Errorf("%d runs have %d numbers, listed as %+v", len(jobs), len(results), whole.Runs)
	}
	for _, listed := range whole.Runs {
		if fmt.Sprint(listed) == fmt.Sprint(results[listed.Run]) {
			delete(results, listed.Run)
		}
	}
	if len(results) > 0 {
		t.Errorf("the container's report lacks %+v", results)
	}
	if text := j.Must("report", j.ID); whole.Outcome != "running" || whole.CPUSeconds < 1 || whole.PeakMemoryBytes < 20*mebibyte ||
		strings.Contains(text, "\n  \"exitStatus\"") {
		t.Errorf("want figures and no status in %.600s", text)
	}
}

func (j judge) limitsHold(t *testing.T) {
	for by, c := range map[string]struct{ way, limit, cause string }{
		byExec: {"lift-and-hog", "--memory 20m", "oom"}, byScript: {"lift-and-loop", "--cpu-time 2s", "cpu-time-limit"},
	} {
		if got := j.submit(t, by, "0", roomy+c.limit, c.way); got.Stdout != "" || got.Status != 137 || got.result.Cause != c.cause {
			t.Errorf("%s by %s: %v\n%+v", c.way, by, got.Result, got.result)
		}
	}
}

func (j judge) nothingOutlives(t *testing.T) {
	const daemon = "setsid /judge/entry sleep </dev/null >/dev/null 2>&1 & until pidof entry; do :; done"
	if got := j.Exec(daemon, "--report", j.dir+"/unlimited"); got.Status != 0 || j.entries(t) != "1" {
		t.Errorf("an exec with no limit has lost its child: %v", got)
	}
	j.Output("killall entry; while pidof entry; do :; done")

	for _, args := range [][]string{{"--wall-clock", "1h", j.ID}, {j.ID, "/.csbx/run"}} {
		caller := j.Command(slices.Concat([]string{"exec"}, args, []string{"/judge/entry", "sleep"})...)
		fixture.Check(t, caller.Start())
		fixture.Eventually(t, "the run has started", func() bool { return j.entries(t) == "1" })
		fixture.Check(t, caller.Process.Kill())
		_ = caller.Wait() // It was killed.
		fixture.Eventually(t, "the run has ended with its caller", func() bool { return j.entries(t) == "0" })
	}
	// What is left is this exec's own.
	fixture.Eventually(t, "the runs' cgroups are gone", func() bool { return j.Output("ls -d /sys/fs/cgroup/csbx-run-* | wc -l") == "1\n" })
}

func (j judge) followsNoLink(t *testing.T) {
	j.Output("ln -s " + j.dir + "/victim /judge/link")
	got := j.Call("exec", "--report", j.dir+"/link", j.ID, "true")
	if _, err := os.Stat(j.dir + "/victim"); err == nil || got.Status != 255 || !strings.Contains(got.Stderr, "symbolic link") {
		t.Errorf("the host followed the guest's link: %v", got)
	}
}

func (j judge) refusesBadLimits(t *testing.T) {
	for flags, want := range map[string]string{
		"--cpu-time 11m":       "--cpu-time 11m0s is wider than the container's limit of 10m0s",
		"--memory 2g":          "--memory 2GiB is wider than the container's limit of 1GiB",
		"--memory 64":          "--memory 64B is too small; give at least 1MiB",
		"--wall-clock 0":       "--wall-clock 0s is too small",
		"--output lots":        `--output: "lots" is not a size`,
		"--report /no/\x1b[2J": `/no/\x1b[2J: no such file or directory`,
	} {
		got := j.Call(slices.Concat([]string{"exec"}, strings.Fields(flags), []string{j.ID, "echo", "ran"})...)
		fixture.ExpectFailure(t, got, 255, want)
	}
}

// insideCRun has what depends on the real profile. guest/internal/run tests the options.
func (j judge) insideCRun(t *testing.T) {
	wantOutput(t, j.Exec(`r=/.csbx/run; $r $r --memory 8m true; echo $?; $r $r echo plain; $r --cpu-time=1m sh -c 'ulimit -t'`), "125 plain 600")
	j.Must("exec", "--user", "1000", "--cwd", "/judge", j.ID, "/.csbx/run", "--scratch", "./entry", "dig")
	fixture.Expect(t, "scratch folders that are left", j.Output("ls /.csbx/scratch"), "")
}

// runsKeepApart has what depends on the real profile, kernel and file systems.
// guest/internal/run tries every way.
func (j judge) runsKeepApart(t *testing.T) {
	const script = `cd /tmp; echo old >own; echo old >/judge/own; mkfifo ready; r=/.csbx/run
		$r --scratch sh -c 'echo secret >$TMPDIR/file; echo $$ $PPID $TMPDIR; exec sleep 86400' >ready & read pid waiter dir <ready
		for way in "kill $pid" "kill $$" "tee /proc/$pid/fd/1" "renice -n 5 -p $pid" "cat $dir/file" "touch /tmp/new" "tee /tmp/own" "chmod 0 /tmp/own" "rm /judge/own"; do
			$r --scratch $way </dev/null >/dev/null 2>&1 && echo $way
		done
		$r ls /.csbx/scratch 2>/dev/null
		$r --scratch /judge/entry empty-file /judge/own; cat own /judge/own; $r --scratch touch new && $r sh -c 'echo new >own'; cat own
		kill -KILL $waiter; while [ -d $dir ]; do :; done; rm own /judge/own ready`
	for _, user := range []string{"0", "1000"} {
		wantOutput(t, j.Exec(script, "--user", user), "old old new")
	}
}

// ownUseOnly shows that libcontainer, the launcher and a core are on no run's account.
func (j judge) ownUseOnly(t *testing.T) {
	for _, by := range []string{byExec, byRun} {
		if got := j.submit(t, by, "1000", "--memory 1m", "empty"); got.Status != 0 || got.result.PeakMemoryBytes >= mebibyte {
			t.Errorf("an empty program, by %s: %v\n%+v", by, got.Result, got.result)
		}
	}
	if fixture.InLab() {
		return // There the start of a program can take seconds.
	}
	// Under emulation this dump takes more than the limit, and the program far less.
	got := j.Exec("cd /tmp; ulimit -c unlimited; exec /judge/entry big-core", "--cpu-time", "1s")
	r := lastRun(t, j.Bundle)
	if j.Output("rm /tmp/core"); got.Status != 139 || r.Cause != "crash" {
		t.Errorf("%v\n%+v", got, r)
	}
}

// neighboursFillTheContainer is for one of 64 MiB. The kernel kills the larger run.
func (j judge) neighboursFillTheContainer(t *testing.T) {
	larger := j.Command("exec", "--memory", "50m", "--report", j.dir+"/larger", j.ID, "/judge/entry", "hold", "40")
	held, err := larger.StdoutPipe()
	fixture.Check(t, errors.Join(err, larger.Start()))
	_, err = held.Read(make([]byte, 1))
	fixture.Check(t, err)
	smaller := j.submit(t, byRun, "0", "--memory 50m", "use", "30")
	_ = larger.Wait() // The result tells.
	if r := readResult(t, j.dir+"/larger"); smaller.Status != 0 || r.Cause != "oom" || !strings.Contains(r.Verdict, "the container's memory limit of 64MiB") {
		t.Errorf("%v\n%+v", smaller.Result, r)
	}
	// Of a run in another, the limit that was met is named, once.
	got := j.Call("exec", "--memory", "20m", j.ID, "/.csbx/run", "/judge/entry", "hog")
	if lines := csbxLines(got.Stderr); got.Status != 137 || len(lines) != 1 || !strings.HasSuffix(lines[0], "--memory 20MiB") || lastRun(t, j.Bundle).Cause != "oom" {
		t.Error(got)
	}
}

func (j judge) eachRunHasItsOwnEvents(t *testing.T) {
	for range 2 {
		got := j.Exec("ulimit -S -t 1; exec /judge/entry loop")
		if r := lastRun(t, j.Bundle); got.Status != 152 || r.Cause != "cpu-time-limit" || len(r.Events) != 1 || !slices.Equal(csbxLines(got.Stderr), []string{r.Verdict}) {
			t.Errorf("%v\n%+v", got, r)
		}
	}
}

func TestAJudgeInOneSandbox(t *testing.T) {
	j := startJudge(t, confine(t, fixture.Idle(t).AsLayer(), "c-build"))
	for _, step := range []struct {
		name string
		test func(judge, *testing.T)
	}{
		{"judges all", judge.judgesAll},
		{"limits hold", judge.limitsHold},
		{"nothing outlives its run", judge.nothingOutlives},
		{"no link is followed", judge.followsNoLink},
		{"bad limits", judge.refusesBadLimits},
		{"inside c-run", judge.insideCRun},
		{"runs keep apart", judge.runsKeepApart},
		{"only a run's own use counts", judge.ownUseOnly},
		{"own events", judge.eachRunHasItsOwnEvents},
	} {
		t.Run(step.name, func(t *testing.T) { step.test(judge{j.In(t), j.dir, j.container}, t) })
	}
	j.Must("kill", j.ID, "KILL")
	if r := runsOf(t, j.Bundle); r.ExitStatus != 137 || r.Outcome != "exited" || r.Cause != "" {
		t.Errorf("a run's limit is taken for the container's: %s, %s", r.Outcome, r.Verdict)
	}
}

// c-run allows neither the fork nor the socket that /.csbx/run needs.
func TestRunsUnderAProfileWithNoChildren(t *testing.T) {
	j := startJudge(t, confine(t, fixture.Idle(t), "c-run", small, "limits.cpu_time = '1300ms'"))
	if got := j.submit(t, byRun, "1000", "--output 6", "print"); got.Stdout != "again\n" || got.result.Cause != "output-limit" {
		t.Errorf("%v\n%+v", got.Result, got.result)
	}
	if got := j.submit(t, byExec, "0", "", "fork"); got.Status != 159 || !strings.Contains(got.Stderr, "clone; c-run allows no child processes") {
		t.Error(got.Result)
	}
	wantOutput(t, j.Exec("exec /.csbx/run echo in place"), "in place")
	// The rlimit alone would allow two seconds.
	if got := j.submit(t, byExec, "0", "", "loop"); got.Status != 152 || got.result.Cause != "cpu-time-limit" || got.result.CPUSeconds < 1.2 || got.result.CPUSeconds > 1.7 {
		t.Errorf("%v\n%+v", got.Result, got.result)
	}
}

func TestEachRunMeetsTheContainersLimitsAnew(t *testing.T) {
	b := confine(t, fixture.Idle(t), "c-build", small, "limits.pids = 24", "syscalls.deny = ['socket']")
	out := b.Volume("/out")
	startJudge(t, b).neighboursFillTheContainer(t)
	for range 2 {
		for kind, script := range map[string]string{
			"pids-limit": "while :; do sleep 86400 & done",
			"disk-limit": "dd if=/dev/zero of=/big bs=1M; rm /big",
		} {
			got := b.Exec(script, "--wall-clock", "9m")
			r := lastRun(t, b)
			if len(r.Events) != 1 || r.Events[0].Kind != kind || !slices.Equal(csbxLines(got.Stderr), []string{r.Verdict}) {
				t.Errorf("%v\n%+v", got, r)
			}
		}
	}
	// Mounts have a budget of their own.
	got, r := b.Exec("exec dd if=/dev/zero of=/out/file bs=1M count=40"), lastRun(t, b)
	info, err := os.Stat(out + "/file")
	fixture.Check(t, err)
	if got.Status == 0 || info.Size() > 16<<20 || info.Size() < 8<<20 || len(r.Events) != 1 || r.Events[0].Kind != "disk-limit" || r.Events[0].Detail != "/out" {
		t.Errorf("%d bytes reached the host; %v\n%+v", info.Size(), got, r)
	}
	// This filter would kill a waiter for its socket.
	wantOutput(t, b.Exec("/.csbx/run echo in place; /.csbx/run --memory 8m true; echo $?"), "in place 125")
}

func TestAStatusThatIsPassedOnKeepsItsCause(t *testing.T) {
	b := confine(t, fixture.Shell(t, "/.csbx/run /probes/mount; /.csbx/run --wall-clock 100ms sleep 86400; exit $?"), "c-build", small)
	got, r := b.Run(), runsOf(t, b)
	if got.Status != 137 || r.Cause != "wall-clock-limit" || len(r.Runs) != 2 || !slices.Equal(csbxLines(got.Stderr), []string{r.Runs[0].Verdict, r.Runs[1].Verdict}) {
		t.Errorf("%v\n%+v", got, r)
	}
}

func TestRunsWithNoProfile(t *testing.T) {
	j := startJudge(t, fixture.Idle(t))
	before := j.Output("cat /proc/1/cgroup")
	if got, r := j.Exec("cat /proc/self/cgroup; kill -TERM $$"), lastRun(t, j.Bundle); got.Stdout != before || got.Stderr != "" ||
		r.Signal != "SIGTERM" || r.PeakMemoryBytes == 0 {
		t.Errorf("an exec with no limit should be as under runc: %v\n%+v", got, r)
	}
	for _, s := range submissions {
		if s.way != "hog" && s.way != "print" {
			continue
		}
		if got := j.submit(t, byExec, "1000", s.limits, s.way); !s.check(got) {
			t.Errorf("%s: %.400v\n%+v", s.way, got.Result, got.result)
		}
	}
	if got := j.submit(t, byExec, "1000", "--memory 1m", "empty"); got.Status != 0 {
		t.Errorf("an empty program has paid for libcontainer: %v\n%+v", got.Result, got.result)
	}
	fixture.ExpectFailure(t, j.Call("exec", "--memory", "8m", j.ID, "absent"), 255, "executable file not found")
	path := filepath.Join(t.TempDir(), "result")
	if got := j.Detach("exec", "--detach", "--report", path, j.ID, "sh", "-c", "exit 3").Wait(); got.Status != 3 || readResult(t, path).ExitStatus != 3 {
		t.Error(got)
	}
	// Cores are left to the kernel.
	if got, r := j.Exec("cat /proc/sys/kernel/core_pattern; /judge/entry null"), lastRun(t, j.Bundle); got.Stdout != "core\n" || len(r.Events) > 0 {
		t.Errorf("%v\n%+v", got, r)
	}
}
