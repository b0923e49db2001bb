package e2e

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/console"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// startAndAwaitLine returns a command's stdout once a line has come.
func startAndAwaitLine(t *testing.T, cmd *exec.Cmd) io.Closer {
	output, err := cmd.StdoutPipe()
	fixture.Check(t, errors.Join(err, cmd.Start()))
	_, err = bufio.NewReader(output).ReadString('\n')
	fixture.Check(t, err)
	return output
}

func TestExec(t *testing.T) {
	b := fixture.Idle(t)
	first := b.Start()

	t.Run("gives all output and the status", func(t *testing.T) {
		b := b.In(t)
		expect(t, b.Exec(`seq 30000; seq 20000 >&2; exit 9`), fixture.Result{Stdout: fixture.Seq(30000), Stderr: fixture.Seq(20000), Status: 9})
	})
	t.Run("takes stdin to its end", func(t *testing.T) {
		b := b.In(t)
		b.Stdin = strings.NewReader(fixture.Seq(100000))
		expect(t, b.Exec(`cat`), fixture.Result{Stdout: fixture.Seq(100000)})
	})
	t.Run("keeps the order of merged output", func(t *testing.T) {
		b := b.In(t)
		output, err := b.Command("exec", b.ID, "sh", "-c", `for n in $(seq 1 2 200); do echo $n; echo $((n+1)) >&2; done`).CombinedOutput()
		if err != nil || string(output) != fixture.Seq(200) {
			t.Errorf("%v: %s", err, output)
		}
	})
	t.Run("takes its flags, in the container's namespaces", func(t *testing.T) {
		b := b.In(t)
		script := `echo $(id -u) $(id -G) $PWD "$V"; tr '\0' ' ' </proc/1/cmdline; echo again >/dev/stdout`
		expect(t, b.Exec(script, "--user", "12:34", "-g", "56", "--cwd", "/tmp", "-e", "V=a, b "),
			fixture.Result{Stdout: "12 34 56 /tmp a, b \nsleep 86400 again\n"})
	})
	t.Run("fails as runc does for a missing command", func(t *testing.T) {
		b := b.In(t)
		result := b.Call("exec", b.ID, "absent")
		expectRefusal(t, result, "executable file not found")
		if result.Status != 255 {
			t.Errorf("status %d, want 255", result.Status)
		}
	})
	t.Run("ends although a child keeps its output", func(t *testing.T) {
		b := b.In(t)
		expect(t, b.Exec(`sleep 86400 & echo left`), fixture.Result{Stdout: "left\n"})
	})
	t.Run("gets SIGPIPE when its reader leaves", func(t *testing.T) {
		b := b.In(t)
		cmd := b.Command("exec", b.ID, "yes")
		startAndAwaitLine(t, cmd).Close()
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(unix.SIGPIPE) {
			t.Error(err)
		}
	})
	t.Run("takes the signals of its stand-in", func(t *testing.T) {
		b := b.In(t)
		process := b.Detach("exec", "--detach", b.ID, "sh", "-c", `echo ready; exec sleep 86400`)
		process.AwaitOutput("ready")
		fixture.Check(t, unix.Kill(process.PID, unix.SIGUSR1))
		expect(t, process.Wait(), fixture.Result{Stdout: "ready\n", Status: 128 + int(unix.SIGUSR1)})
	})
	t.Run("dies with its stand-in", func(t *testing.T) {
		b := b.In(t)
		process := b.Detach("exec", "--detach", b.ID, "sh", "-c", `echo $$ >/tmp/pid; echo ready; exec sleep 86400`)
		process.AwaitOutput("ready")
		fixture.Check(t, unix.Kill(process.PID, unix.SIGKILL))
		b.Output(`while [ -d /proc/$(cat /tmp/pid) ]; do sleep 0.1; done`)
	})
	t.Run("is killed with its container", func(t *testing.T) {
		b := b.In(t)
		process := b.Detach("exec", "--detach", b.ID, "sleep", "86400")
		b.Must("kill", b.ID, "KILL")
		expect(t, process.Wait(), fixture.Result{Status: 137})
		expect(t, first.Wait(), fixture.Result{Status: 137})
	})
}

func TestRunPassesOnSignals(t *testing.T) {
	b := fixture.Shell(t, `trap 'exit 21' INT; echo ready; while :; do sleep 0.1; done`)
	b.Save()
	cmd := b.Command("run", b.ID)
	startAndAwaitLine(t, cmd)
	fixture.Check(t, cmd.Process.Signal(syscall.SIGINT))
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 21 {
		t.Error(err)
	}
}

func TestTerminalThroughAConsoleSocket(t *testing.T) {
	b := fixture.Shell(t, `tty; read line; echo "got $line"
		for size in '50 190' '30 100'; do until [ "$(stty size)" = "$size" ]; do sleep 0.1; done; echo "is $size"; done
		trap 'exit 5' INT; echo waiting; while :; do sleep 0.1; done`)
	b.Spec.Process.Terminal = true
	b.Save()
	process, master := onTerminal(t, b, "create", b.ID)
	// Ending the stand-in ends a read that would wait for ever.
	defer time.AfterFunc(fixture.Patience, func() { _ = unix.Kill(process.PID, unix.SIGKILL) }).Stop()

	var screen []byte
	await := func(text string) {
		t.Helper()
		for buffer := make([]byte, 256); !bytes.Contains(screen, []byte(text)); {
			n, err := master.Read(buffer)
			if err != nil {
				t.Fatalf("waiting for %q, the terminal shows %q: %v", text, screen, err)
			}
			screen = append(screen, buffer[:n]...)
		}
	}
	send := func(keys string) {
		_, err := master.Write([]byte(keys))
		fixture.Check(t, err)
	}
	fixture.Check(t, master.Resize(console.WinSize{Height: 50, Width: 190}))
	b.Must("start", b.ID)
	await("/dev/pts/0\r\n")
	send("hi\r")
	await("is 50 190")
	fixture.Check(t, master.Resize(console.WinSize{Height: 30, Width: 100}))
	await("waiting\r\n")
	// One echo, and one carriage return for each line.
	if want := "/dev/pts/0\r\nhi\r\ngot hi\r\nis 50 190\r\nis 30 100\r\nwaiting\r\n"; string(screen) != want {
		t.Errorf("the terminal shows %q, want %q", screen, want)
	}
	send("\x03")
	expect(t, process.Wait(), fixture.Result{Status: 5})
}

func TestRunGivesStdioAndStatusFromAnotherKernel(t *testing.T) {
	b := fixture.Shell(t, `cat; echo err >&2; cat /proc/sys/kernel/random/boot_id >/boot_id; exit 3`)
	b.Stdin = strings.NewReader("in\n")
	expect(t, b.Run(), fixture.Result{Stdout: "in\n", Stderr: "err\n", Status: 3})
	if guest := fixture.ReadFile(t, b.Rootfs+"/boot_id"); guest == "" || guest == fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id") {
		t.Errorf("the workload saw the boot id %q, which is not that of a kernel of its own", guest)
	}
	fixture.Expect(t, "containers that are left", b.Must("list", "--quiet"), "")
}
