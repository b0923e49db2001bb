package e2e

import (
	"io"
	"os"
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
	onBoth(t, func(t *testing.T, program string) {
		once, idle := fixture.Shell(t, "echo hi"), fixture.Idle(t)
		once.Program, idle.Program, once.Spec.Process.Terminal = program, program, true
		once.Save()
		fixture.Expect(t, "run to a file", fromATerminal(t, once, "file", "run", once.ID), "hi\n")
		idle.Start()
		for output, want := range map[string]string{"file": "hi\n", "pipe": "hi\n", "terminal": "hi\r\n"} {
			// Both runtimes change the terminal while the program is starting.
			const script = "sleep 0.2; echo hi"
			fixture.Expect(t, "exec to a "+output, fromATerminal(t, idle, output, "exec", "--tty", idle.ID, "sh", "-c", script), want)
		}
		_, master := onTerminal(t, idle, "exec", "--detach", "--tty", idle.ID, "echo", "hi")
		fixture.Expect(t, "exec to a console socket", readScreen(master), "hi\r\n")
	})
}

// onTerminal runs a subcommand that leaves a stand-in, and returns the master that its console socket got.
func onTerminal(t *testing.T, b *fixture.Bundle, subcommand string, args ...string) (*fixture.Detached, console.Console) {
	socket, err := gorunc.NewConsoleSocket(t.TempDir() + "/s")
	fixture.Check(t, err)
	defer socket.Close()
	process := b.Detach(subcommand, append([]string{"--console-socket", socket.Path()}, args...)...)
	master, err := socket.ReceiveMaster()
	fixture.Check(t, err)
	t.Cleanup(func() { master.Close() })
	return process, master
}

// readScreen returns all that a terminal shows until its stand-in has gone.
func readScreen(master console.Console) string {
	screen, _ := io.ReadAll(master) // It ends in EIO, which can come just ahead of the last bytes.
	rest, _ := io.ReadAll(master)
	return string(screen) + string(rest)
}
