package e2e

import (
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/containerd/console"
	gorunc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// fromATerminal runs a verb as a user's shell would, and returns what arrives
// at its output: a "file", a "pipe" or the "terminal" itself.
func fromATerminal(t *testing.T, b *fixture.Bundle, output string, args ...string) string {
	t.Helper()
	master, path, err := console.NewPty()
	fixture.Check(t, err)
	defer master.Close()
	terminal, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
	fixture.Check(t, err)
	defer terminal.Close()
	file, err := os.Create(b.Dir + "/out")
	fixture.Check(t, err)
	defer file.Close()
	var pipe strings.Builder
	cmd := b.Command(args...)
	cmd.Stdin, cmd.Stderr = terminal, terminal
	cmd.Stdout = map[string]io.Writer{"file": file, "pipe": &pipe, "terminal": terminal}[output]
	before, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	fixture.Check(t, err)
	runErr := cmd.Run()
	if after, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS); err != nil || *after != *before {
		t.Errorf("the terminal was %+v, and is left %+v (%v)", before, after, err)
	}
	terminal.Close()
	screen, _ := io.ReadAll(master) // It ends in EIO.
	if runErr != nil {
		t.Fatalf("%q: %v: %s", args, runErr, screen)
	}
	return fixture.ReadFile(t, file.Name()) + pipe.String() + string(screen)
}

func TestAForegroundTerminalEndsLinesAsRuncDoes(t *testing.T) {
	runc, err := exec.LookPath("runc")
	if err != nil {
		t.Skip("runc is missing; `make setup` installs it")
	}
	for name, program := range map[string]string{"csbx": fixture.Runtime(t), "runc": runc} {
		t.Run(name, func(t *testing.T) {
			once, idle := fixture.Shell(t, "echo hi"), fixture.Idle(t)
			once.Program, idle.Program, once.Spec.Process.Terminal = program, program, true
			once.Save()
			if got := fromATerminal(t, once, "file", "run", once.ID); got != "hi\n" {
				t.Errorf("run wrote %q to a file", got)
			}
			idle.Start()
			for output, want := range map[string]string{"file": "hi\n", "pipe": "hi\n", "terminal": "hi\r\n"} {
				// Both runtimes change the terminal while the program is starting.
				const script = "sleep 0.2; echo hi"
				if got := fromATerminal(t, idle, output, "exec", "--tty", idle.ID, "sh", "-c", script); got != want {
					t.Errorf("exec wrote %q to a %s, want %q", got, output, want)
				}
			}
			if got := throughAConsoleSocket(t, idle, "echo", "hi"); got != "hi\r\n" {
				t.Errorf("exec wrote %q to a console socket's terminal", got)
			}
		})
	}
}

func throughAConsoleSocket(t *testing.T, b *fixture.Bundle, command ...string) string {
	socket := newConsoleSocket(t)
	b.Detach("exec", append([]string{"--detach", "--tty", "--console-socket", socket.Path(), b.ID}, command...)...)
	master, err := socket.ReceiveMaster()
	fixture.Check(t, err)
	defer master.Close()
	screen, _ := io.ReadAll(master) // It ends in EIO, which can come just ahead of the last bytes.
	rest, _ := io.ReadAll(master)
	return string(screen) + string(rest)
}

func newConsoleSocket(t *testing.T) *gorunc.Socket {
	socket, err := gorunc.NewConsoleSocket(t.TempDir() + "/s")
	fixture.Check(t, err)
	t.Cleanup(func() { socket.Close() })
	return socket
}
