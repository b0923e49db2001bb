package run

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/console"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/launcher"
)

const spin = `sh -c 'while :; do :; done'`

func TestScripts(t *testing.T) {
	const noChild = "csbx: this process may not start a child or reach a socket, and a run's options need both; " +
		"give /.csbx/run as the command of the container or of an exec\n"
	for name, tc := range map[string]struct{ script, output string }{
		"the command is bound": {`echo $$; ulimit -t; ulimit -v; >a; ln a b 2>/dev/null; echo $?`, "2\n600\nunlimited\n1\n"},
		"a run steps down":     {`$r sh -c 'ulimit -t; ulimit -v'`, "30\n4194304\n"},
		"a lower limit stays":  {`ulimit -t 9; $r sh -c 'ulimit -t'`, "9\n"},
		"options keep limits":  {`$r --sanitize --cpu-time=1m -- sh -c 'ulimit -t; ulimit -v'`, "600\nunlimited\n"},
		"help":                 {`$r --help | grep -c -e --scratch -e --sanitize`, "2\n"},
		"sanitizers are advised": {
			`show='echo $LSAN_OPTIONS | sed s,include_if_exists=/.csbx/sanitizers/,@,g'; sh -c "$show"; LSAN_OPTIONS=$LSAN_OPTIONS:mine=1 $r sh -c "$show"`,
			"@disable_coredump=0:@abort_on_error=1:@symbolize=0:@detect_leaks=0\n" +
				"@external_symbolizer_path=:@disable_coredump=0:@abort_on_error=1:@symbolize=0:@detect_leaks=0:mine=1\n",
		},

		"init passes signals on": {`trap 'echo caught; exit' USR1; kill -USR1 1; while :; do :; done`, "caught\n"},
		"init reaps orphans":     {`pid=$(sh -c 'true & echo $!'); while kill -0 $pid 2>/dev/null; do :; done; echo gone`, "gone\n"},
		"so does a waiter":       {`mkfifo ready; $r sh -c 'trap "echo caught; exit 3" TERM; echo >ready; while :; do :; done' & read line <ready; kill $!; wait $!; echo $?`, "caught\n3\n"},
		"a signal's status":      {`$r sh -c 'kill -TERM $$'; echo $?`, "143\n"},
		"closed stdio":           {`$r --output 1k --report report true <&- >&- 2>&-; cat report`, "status 0\n"},

		"a missing program":  {`$r absent; $r ./absent; echo $?`, "csbx: exec absent: executable file not found in $PATH\ncsbx: exec ./absent: no such file or directory\n127\n"},
		"a file for no exec": {`>notes; PATH=/nowhere::/bin $r notes; echo $?`, "csbx: exec notes: permission denied\n126\n"},
		"a name that does not print": {
			`name=$(printf 'a\033[2J\n\233'); $r "$name"; $r "--$name"; $r --report "/no/$name" true; $r --memory "$name" true`,
			`csbx: exec a\x1b[2J\x0a\x9b: executable file not found in $PATH` + "\n" + `csbx: unknown option --a\x1b[2J\x0a\x9b; see /.csbx/run --help` + "\n" +
				`csbx: --report /no/a\x1b[2J\x0a\x9b: no such file or directory` + "\n" + `csbx: --memory: "a\x1b[2J\n\x9b" is not a size; write one like "512MiB" or "2g"` + "\n",
		},
		"a long name": {`$r ./$(printf %05000d 0) 2>&1 | tr -s 0`, "csbx: exec ./0...: file name too long\n"},
		"no program":  {`$r --scratch; echo $?`, "csbx: usage: /.csbx/run [OPTION...] PROGRAM [ARGUMENT...]\n125\n"},
		"bad options": {
			`$r --memoryless true; $r --memory; $r --output=$(printf %0999d 1) true`,
			"csbx: unknown option --memoryless; see /.csbx/run --help\ncsbx: --memory needs a value; see /.csbx/run --help\ncsbx: the options are too long\n",
		},
		"a small limit": {`$r --wall-clock 0 echo ran; echo $?`, "csbx: --wall-clock 0s is too small; give at least 1ms, or leave the flag out\n125\n"},
		"a wide limit":  {`$r --cpu-time 11m echo ran`, "csbx: --cpu-time 11m0s is wider than the container's limit of 10m0s; a run can only narrow it\n"},
		"no socket":     {`$r $r echo in place; $r $r --scratch echo ran`, "in place\n" + noChild},

		"the wall clock":       {`$r --wall-clock 50ms sleep 86400; echo $?`, "wall-clock-limit\n137\n"},
		"the least wall clock": {`for i in $(seq 20); do $r --wall-clock 1ms --report report sleep 86400 2>&-; cat report; done | grep -c 137`, "20\n"},
		"CPU time":             {`$r --cpu-time 50ms ` + spin + `; echo $?`, "cpu-time-limit\n137\n"},
		"a child's CPU time":   {`$r --cpu-time 50ms sh -c '(while :; do :; done) & wait'`, "cpu-time-limit\n"},
		"a stopped waiter":     {`mkfifo ready; $r --cpu-time 200ms --output 1k sh -c 'echo >ready; while :; do :; done' & read line <ready; kill -STOP $!; wait`, "cpu-time-limit\n"},
		"a killed waiter":      {`mkfifo ready; { $r sh -c 'echo $PPID >ready; exec sleep 86400' | cat; } 2>/dev/null & read waiter <ready; kill -KILL $waiter; wait; echo over`, "over\n"},
		"nothing outlives":     {`$r sh -c 'setsid sleep 86400 &' | cat; echo over`, "over\n"},

		"output at its limit":  {`$r --output 6 sh -c 'echo ab; echo cd >&2'; echo $?`, "ab\ncd\n0\n"},
		"both outputs count":   {`$r --output 5 sh -c 'echo ab; echo cd >&2' >out 2>err; echo $?; cat out err | grep -c output-limit`, "137\n1\n"},
		"exactly the limit":    {`$r --output 100000 yes 2>/dev/null | wc -c`, "100000\n"},
		"long output is whole": {`[ "$($r --output 1m seq 50000)" = "$(seq 50000)" ] && echo same`, "same\n"},
		"a reader that stalls": {
			`mkfifo out ready; exec 3<>out; $r --output 1g sh -c 'head -c 70000 /dev/zero; echo >ready; exec sleep 86400' >out &
			read line <ready; while [ -d /sys/fs/cgroup/container/csbx-run-1 ]; do kill $!; done 2>/dev/null; wait $!; echo $?`, "143\n",
		},
		"a reader that leaves": {`{ $r --output 1g yes; echo $? >&2; } | true`, "141\n"},

		"a report":           {`echo stale >report; $r --report report sh -c 'cat report; exit 3'; cat report`, "status 3\n"},
		"a forged report":    {`$r --report report sh -c 'seq 99 >report'; cat report`, "status 0\n"},
		"a replaced report":  {`$r --report report sh -c 'rm report; ln -s victim report'; cat report; ls`, "status 0\nreport\n"},
		"a report on stdout": {`$r --report out echo ran >>out; cat out`, "ran\nstatus 0\n"},
		"no place to report": {`$r --report /no/where echo ran; echo $?`, "csbx: --report /no/where: no such file or directory\n125\n"},
		"scratch":            {`cp /bin/sh .; $r --scratch ./sh -c 'echo *; >file; echo *'; ls /.csbx/scratch`, "*\nfile\n"},
	} {
		t.Run(name, func(t *testing.T) {
			c := create(t, profile(), tc.script)
			if c.run(); c.output.String() != tc.output {
				t.Errorf("got\n%swant\n%s", &c.output, tc.output)
			}
			if left, _ := filepath.Glob(string(c.container.Cgroup) + "/" + runPrefix + "*"); len(left) > 0 {
				t.Errorf("%v is left", left)
			}
		})
	}
}

func TestTheCommandGetsInitsTerminal(t *testing.T) {
	defer create(t, profile(), "").run()
	master, name, err := console.NewPty()
	check(t, err)
	defer master.Close()
	terminal, err := os.OpenFile(name, os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()
	// Only a process with a controlling terminal can open this, and a hang-up would end it.
	cmd := exec.Command(launcher.Init, "/bin/sh", "-c", "echo >/dev/tty")
	cmd.Stdin, cmd.SysProcAttr = terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(t, cmd.Run())
}

func TestAProfileThatWouldKillAWaiterGetsNone(t *testing.T) {
	p := profile()
	p.NoWaiter, p.Workload.Filter = true, filter(unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_KILL_PROCESS, unix.SYS_SOCKET)
	c := create(t, p, `$r echo in place; $r --memory 8m true 2>/dev/null; echo $?`)
	if c.run(); c.output.String() != "in place\n125\n" || len(c.results) > 0 {
		t.Errorf("got %q and %+v", &c.output, c.results)
	}
}

func TestWhatTheKernelCannotEnforceIsRefused(t *testing.T) {
	t.Run("memory", func(t *testing.T) {
		c := create(t, profile(), `$r --scratch --memory 8m echo ran; ls /.csbx/scratch`)
		if c.run(); !regexp.MustCompile(`^csbx: .*memory.max.*\n$`).MatchString(c.output.String()) || len(c.results) > 0 {
			t.Errorf("got %q", &c.output)
		}
	})
	t.Run("Landlock", func(t *testing.T) {
		p := profile()
		p.Workload.Filter = filter(unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS), unix.SYS_LANDLOCK_CREATE_RULESET)
		c := create(t, p, `$r echo ran; echo $?`)
		if c.run(); !regexp.MustCompile(`^csbx: cannot isolate the run .*Landlock.*\n125\n$`).MatchString(c.output.String()) {
			t.Errorf("got %q", &c.output)
		}
	})
	t.Run("Yama", func(t *testing.T) {
		c := create(t, profile(), "$r cat "+tracingSetting)
		if _, during := c.exec(Request{Contained: true}, "cat "+tracingSetting); during != "1" {
			t.Errorf("during a limited exec it is %q", during)
		}
		if c.run(); c.output.String() != "0" {
			t.Errorf("afterwards it is %q", &c.output)
		}
		gate, err := launcher.NewGate()
		check(t, errors.Join(err, os.Remove(tracingSetting)))
		if _, err := c.Begin(Request{Contained: true, Gate: gate}); err == nil || !strings.Contains(err.Error(), "CONFIG_SECURITY_YAMA") {
			t.Errorf("got %v", err)
		}
	})
}
