package engines

import (
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/console"

	"github.com/csbx/csbx/test/internal/fixture"
)

// runUnlogged is "run" for much output. On any runtime, nerdctl cuts that short
// when its logger sees the container exit.
const runUnlogged = "run --rm --log-driver none"

func streams(s *session) {
	if s.client == "nerdctl" && (!s.csbx || !fixture.Emulated()) {
		s.t.Skip("on a busy machine, nerdctl loses the end of the output if the exit follows at once")
	}
	result := s.feed("hi\n", runUnlogged+" -i", busybox, "sh", "-c", "cat; seq 100000; seq 100000 >&2; exit 3")
	s.want("stdout", result.Stdout, "hi\n"+fixture.Seq(100000))
	s.want("stderr", result.Stderr, fixture.Seq(100000))
	s.want("exit code", result.Status, 3)
}

func repeatedOutput(s *session) {
	for range 4 {
		clients := []*background{
			s.spawn(runUnlogged, busybox, "seq", "100000"),
			s.spawn(runUnlogged, busybox, "sh", "-c", "seq 100000 >&2"),
		}
		for _, client := range clients {
			s.want("exit code", client.wait(), 0)
			s.want("output", client, fixture.Seq(100000))
		}
	}
	// Far more than any buffer on the way holds, in both directions at once.
	input := fixture.Seq(1000000)
	s.want("a large input", s.feed(input, runUnlogged+" -i", busybox, "cat").Stdout, input)
}

// terminalScript polls, since engines set the size only after the start.
const terminalScript = `
	until [ "$(stty size 2>&1)" = "50 190" ]; do sleep 0.1; done; echo "first size on $(tty | cut -c-8)"
	until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo "second size"
	read -r line; echo "read $line"
	trap "exit 5" INT; echo "trapped"; while :; do sleep 0.1; done`

// useTerminal takes a client through terminalScript, and returns its exit code.
func (s *session) useTerminal(client *background) int {
	s.t.Helper()
	client.await("first size on /dev/pts\r")
	s.check(client.terminal.Resize(console.WinSize{Height: 30, Width: 100}))
	s.waitFor("the second size", "true", func() string {
		// A client that has only just attached may not be listening for the signal yet.
		s.check(syscall.Kill(-client.cmd.Process.Pid, syscall.SIGWINCH))
		return fmt.Sprint(strings.Contains(client.String(), "second size"))
	})
	client.send("typed\r")
	client.await("read typed")
	client.await("trapped")
	client.send("\x03")
	return client.wait()
}

func terminal(s *session) {
	s.want("exit code", s.useTerminal(s.spawnOnTerminal("run --rm -it", busybox, "sh", "-c", terminalScript)), 5)
}

func (s *session) startError(label, flags, command, message string) int {
	s.t.Helper()
	result := s.try("run --rm "+flags, busybox, command)
	s.same(label+": exit code", result.Status)
	s.same(label+": stdout", result.Stdout)
	s.wantMatch(label, result.Stderr, message)
	return result.Status
}

func startErrors(s *session) {
	code := s.startError("a missing command", "", "missing", "executable file not found")
	if s.client != "nerdctl" {
		s.want("a missing command", code, 127)
	}
	s.startError("a folder", "", "/etc", "permission denied")
}

func moreStartErrors(s *session) {
	s.startError("a missing path", "", "/bin/missing", "no such file or directory")
	s.startError("not executable", "", "/etc/passwd", "permission denied")
	s.startError("a file as the working folder", "-w /etc/passwd", "true", "(?i)not a directory|not a dir|exists")

	s.write("script", "#!/bin/missing\n")
	s.host.Must(s.t, "chmod", "+x", s.path("script"))
	// This fails only at execve, where runc's status depends on its version.
	result := s.try("run --rm -v "+s.dir+":/w", busybox, "/w/script")
	s.wantMatch("a missing interpreter", result.Stderr, "no such file or directory")
	s.wantMatch("a missing interpreter: exit code", fmt.Sprint(result.Status), "^(1|255)$")
}

func crash(s *session) {
	s.want("exit code", s.try("run --rm", busybox, "probe", "crash").Status, 139)
}

func execs(s *session) {
	const identity = `echo $(cat /proc/sys/kernel/random/boot_id) $(for n in pid mnt net ipc uts; do readlink /proc/self/ns/$n; done)`
	s.must("run -d --name main -e INHERITED=1", busybox, "sh", "-c", identity+" >/identity; "+idle)
	s.waitFor("the log", "ready", func() string { return s.must("logs main") })

	before := time.Now().Unix()
	result := s.feed("hi\n", "exec -i main sh -c", "date +%s >/date; cat; seq 100000; seq 100000 >&2; exit 4")
	after := time.Now().Unix()
	s.want("stdout", result.Stdout, "hi\n"+fixture.Seq(100000))
	if s.client != "nerdctl" { // It reports a failed exec in its own words, and with 1.
		s.want("stderr", result.Stderr, fixture.Seq(100000))
		s.want("exit code", result.Status, 4)
	}
	s.same("exit code", result.Status)

	s.execFacts("", []fact{
		{`[ "$(` + identity + `)" = "$(cat /identity)" ] && echo shared`, "shared"},
		{fmt.Sprintf(`d=$(cat /date); [ $d -ge %d -a $d -le %d ] && echo right || echo $d`, before-1, after+1), "right"},
		{"nproc", strconv.Itoa(min(runtime.NumCPU(), 32))},
		{"ip route | grep -c ^default", "1"},
		{"grep -E '^(Cap|Seccomp:|NoNewPrivs|Umask|Groups|SigBlk)' /proc/self/status", ""},
		{"ls /proc/self/fd", ""},
		{"ls /dev | grep -vx core", ""}, // That link is there if the kernel has /proc/kcore.
		{"echo out >/dev/stdout | cat; echo $HOME", ""},
	})
	s.want("the kernel is the host's", s.sharesKernel(s.sh("cat /identity")), !s.csbx)
	s.execFacts("-u 1234:5678 -w /tmp -e ADDED=2", []fact{
		{"echo $(id -u) $(id -g) $PWD $INHERITED $ADDED", "1234 5678 /tmp 1 2"},
		{"grep CapEff /proc/self/status", ""},
	})
	s.same("a missing command", s.try("exec main missing").Status)
	s.same("a crash", s.try("exec main probe crash").Status)
	s.same("on a terminal", s.useTerminal(s.spawnOnTerminal("exec -it main sh -c", terminalScript)))

	running := s.spawn("exec main sh -c", "echo started; sleep 1000")
	running.await("started")
	s.must("kill main")
	s.same("an exec when its container is killed", running.wait())
	s.want("the killed container", s.must("wait main"), 137)
}

// sharesKernel reports whether output has the boot ID of the host's kernel.
func (s *session) sharesKernel(output string) bool {
	s.t.Helper()
	s.wantMatch("a boot ID", output, `[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)
	return strings.Contains(output, s.host.Must(s.t, "cat", "/proc/sys/kernel/random/boot_id"))
}
