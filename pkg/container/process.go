package container

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/containerd/console"
	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runc/libcontainer/utils"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/csbx/csbx/pkg/protocol"
)

// IO says how a process is joined to its caller. Unless it gets a terminal
// through ConsoleSocket, it has the caller's stdio.
type IO struct {
	// Foreground says that the caller will call [Process.Wait].
	Foreground bool
	// ConsoleSocket is sent the master of the process's terminal.
	ConsoleSocket string
	// PIDFile is given the pid of the stand-in, and PidfdSocket is sent a pidfd.
	PIDFile, PidfdSocket string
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

// Process is the stand-in of a guest process, and a child of the caller.
type Process struct {
	id       protocol.ProcessID
	terminal bool
	cmd      *exec.Cmd
	signals  chan os.Signal
}

func (p *Process) attachment() protocol.Attachment {
	stdout, outErr := os.Stdout.Stat()
	stderr, errErr := os.Stderr.Stat()
	return protocol.Attachment{Process: p.id, MergedOutput: outErr == nil && errErr == nil && os.SameFile(stdout, stderr)}
}

// start gives a stand-in its stdio, and starts it in a session of its own.
func (p *Process) start(cmd *exec.Cmd, io IO) error {
	// An engine waits for whatever holds a descriptor that it leaked.
	if err := utils.CloseExecFrom(3); err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = reopened(os.Stdin, null), reopened(os.Stdout, null), reopened(os.Stderr, null)
	cmd.SysProcAttr.Setsid = true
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
	p.cmd = cmd
	return nil
}

// reopened returns null if file is the same device. containerd hands over a
// read-only /dev/null as output, and counts on the runtime to open it anew.
func reopened(file, null *os.File) *os.File {
	given, givenErr := file.Stat()
	device, deviceErr := null.Stat()
	if givenErr == nil && deviceErr == nil && os.SameFile(given, device) {
		return null
	}
	return file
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

// announce tells the caller's engine which process stands in.
func (p *Process) announce(io IO) error {
	if io.Foreground {
		// From here on a signal is the process's, even before Wait is called.
		p.signals = make(chan os.Signal, 128)
		signal.Notify(p.signals)
	}
	if io.PidfdSocket != "" {
		var sendErr error
		err := p.cmd.Process.WithHandle(func(pidfd uintptr) { sendErr = sendDescriptor(io.PidfdSocket, "pidfd", pidfd) })
		if err := errors.Join(err, sendErr); err != nil {
			return fmt.Errorf("send the pidfd: %w", err)
		}
	}
	if io.PIDFile == "" {
		return nil
	}
	// Engines fail on a newline here.
	return atomicwriter.WriteFile(io.PIDFile, []byte(strconv.Itoa(p.cmd.Process.Pid)), 0o644)
}

// reap ends the stand-in of a process that could not be started.
func (p *Process) reap() {
	if p != nil && p.cmd != nil {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
	}
}

// Wait is for a process in the foreground. It passes on the caller's signals
// and terminal until the process ends, and returns its exit status, which is
// 128 plus the number of a signal that killed it.
func (p *Process) Wait() (int, error) {
	if stdin := int(os.Stdin.Fd()); p.terminal && term.IsTerminal(stdin) {
		before, err := term.MakeRaw(stdin)
		if err != nil {
			return 0, err
		}
		defer func() { _ = term.Restore(stdin, before) }()
	}
	ended := make(chan error, 1)
	go func() { ended <- p.cmd.Wait() }()
	for {
		select {
		case received := <-p.signals:
			if received != unix.SIGCHLD && received != unix.SIGURG && received != unix.SIGPIPE {
				_ = p.cmd.Process.Signal(received) // It may just have ended.
			}
		case err := <-ended:
			if p.cmd.ProcessState == nil {
				return 0, err
			}
			status, _ := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
			return utils.ExitStatus(unix.WaitStatus(status)), nil
		}
	}
}
