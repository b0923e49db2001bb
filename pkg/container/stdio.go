package container

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"

	"github.com/containerd/console"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// IO says how a process is joined to its caller.
type IO struct {
	// Foreground lends the process the caller's signals until it ends, but for
	// those of job control, and the caller's terminal during [Process.Wait].
	Foreground bool
	// ConsoleSocket is sent the master of the process's terminal.
	ConsoleSocket string
	// PIDFile is given the pid of the stand-in, and PidfdSocket is sent a pidfd.
	PIDFile, PidfdSocket string
	// Stdin, Stdout and Stderr are the process's, unless it has ConsoleSocket.
	// One that is nil is the caller's own.
	Stdin, Stdout, Stderr *os.File
}

func (io IO) check(process *specs.Process) error {
	if process.Terminal && !io.Foreground && io.ConsoleSocket == "" {
		return errors.New("a detached process cannot have a terminal without --console-socket; pass one, or set terminal to false")
	}
	if io.ConsoleSocket != "" && (io.Foreground || !process.Terminal) {
		return errors.New("--console-socket is only for a detached process with a terminal; remove it, or set terminal to true")
	}
	return nil
}

func (io IO) withDefaults() IO {
	io.Stdin, io.Stdout, io.Stderr = cmp.Or(io.Stdin, os.Stdin), cmp.Or(io.Stdout, os.Stdout), cmp.Or(io.Stderr, os.Stderr)
	return io
}

// start gives a stand-in its stdio, and starts it.
func (io IO) start(cmd *exec.Cmd) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = reopened(io.Stdin, null), reopened(io.Stdout, null), reopened(io.Stderr, null)
	if io.ConsoleSocket != "" {
		terminal, err := sendTerminal(io.ConsoleSocket)
		if err != nil {
			return fmt.Errorf("set up the terminal: %w", err)
		}
		defer terminal.Close()
		cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
		cmd.SysProcAttr.Setctty = true // So that it hears of resizes and hang-ups.
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", cmd.Args[0], err)
	}
	return nil
}

// reopened returns null if file is the same device. containerd hands over a
// read-only /dev/null as output, and counts on the runtime to open it anew.
func reopened(file, null *os.File) *os.File {
	if sameFile(file, null) {
		return null
	}
	return file
}

func sameFile(a, b *os.File) bool {
	first, firstErr := a.Stat()
	second, secondErr := b.Stat()
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// sendTerminal makes a terminal, sends its master, and returns its other end.
// It is raw, since the guest's terminal does the echoing and the editing.
func sendTerminal(socket string) (*os.File, error) {
	master, path, err := console.NewPty()
	if err != nil {
		return nil, err
	}
	defer master.Close()
	terminal, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if _, err = term.MakeRaw(int(terminal.Fd())); err == nil {
		err = sendDescriptor(socket, master.Name(), master.Fd())
	}
	if err != nil {
		terminal.Close()
		return nil, err
	}
	return terminal, nil
}

func sendDescriptor(socket, name string, fd uintptr) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if err != nil {
		return err
	}
	defer conn.Close()
	_, _, err = conn.WriteMsgUnix([]byte(name), unix.UnixRights(int(fd)), nil)
	return err
}
