package container

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"

	"github.com/containerd/console"
	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runc/libcontainer/utils"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/protocol"
)

// Process is the stand-in of a guest process, and a child of the caller.
type Process struct {
	id       protocol.ProcessID
	terminal bool
	io       IO
	cmd      *exec.Cmd
	signals  chan os.Signal
	// lifeline closes with the caller, for a process that is to end then.
	lifeline *standin.Pending
	// wait reaps the stand-in. Nothing calls it unasked, since an engine reaps
	// a detached one itself.
	wait func() error
}

func newProcess(spec *specs.Process, io IO) (*Process, error) {
	return &Process{id: protocol.ProcessID(rand.Text()), terminal: spec.Terminal, io: io.withDefaults()}, io.check(spec)
}

// lendsTerminal tells whether the caller's stdio stands for the process's
// terminal. As in runc, lines then end in LF, and it is the caller's terminal,
// if the output goes to one, that adds the CR.
func (p *Process) lendsTerminal() bool { return p.terminal && p.io.Foreground }

func (p *Process) standIn(verdict bool, profile string) sandbox.StandIn {
	return sandbox.StandIn{
		Config:       standin.Config{Process: p.id, Terminal: p.terminal, BareNewlines: p.lendsTerminal(), Verdict: verdict, Profile: profile},
		MergedOutput: sameFile(p.io.Stdout, p.io.Stderr),
		Start: func(cmd *exec.Cmd) error {
			err := p.io.start(cmd)
			if err == nil {
				p.cmd, p.wait = cmd, sync.OnceValue(cmd.Wait)
			}
			return err
		},
	}
}

// announce tells the caller's engine which process stands in.
func (p *Process) announce() error {
	if p.io.PidfdSocket != "" {
		var sendErr error
		err := p.cmd.Process.WithHandle(func(pidfd uintptr) { sendErr = sendDescriptor(p.io.PidfdSocket, "pidfd", pidfd) })
		if err := errors.Join(err, sendErr); err != nil {
			return fmt.Errorf("send the pidfd: %w", err)
		}
	}
	if p.io.Foreground {
		p.borrowSignals()
	}
	if p.io.PIDFile == "" {
		return nil
	}
	// Engines fail on a newline here.
	pid := []byte(strconv.Itoa(p.cmd.Process.Pid))
	if createWhole(p.io.PIDFile, pid) == nil {
		return nil
	}
	return atomicwriter.WriteFile(p.io.PIDFile, pid, pidFileMode)
}

const pidFileMode = 0o644

// createWhole makes a file that has no name until it is whole, so that a kill leaves
// nothing. It fails if the name is taken, or the file system has no such files.
func createWhole(path string, content []byte) error {
	file, err := os.OpenFile(filepath.Dir(path), os.O_WRONLY|unix.O_TMPFILE, pidFileMode)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.Write(content)
	if err := errors.Join(err, file.Chmod(pidFileMode)); err != nil {
		return err
	}
	return unix.Linkat(unix.AT_FDCWD, fmt.Sprintf("/proc/self/fd/%d", file.Fd()), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
}

// borrowSignals keeps signals for the process, even before Wait is called, and
// gives them back as they were when it ends, even if Wait never is.
func (p *Process) borrowSignals() {
	const backlog, lastSignal = 128, 64
	var borrowed, ignored []os.Signal
	for number := unix.Signal(1); number <= lastSignal; number++ {
		switch number {
		case unix.SIGCHLD, unix.SIGURG, unix.SIGPIPE:
			// These are about the caller itself.
		case unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGCONT:
			// Go never gives these back, and the program could no longer be suspended.
		default:
			borrowed = append(borrowed, number)
			if signal.Ignored(number) {
				ignored = append(ignored, number)
			}
		}
	}
	p.signals = make(chan os.Signal, backlog)
	signal.Notify(p.signals, borrowed...)
	p.wait = sync.OnceValue(func() error {
		err := p.cmd.Wait()
		p.lifeline.Close()
		for _, number := range ignored {
			signal.Ignore(number)
		}
		signal.Stop(p.signals)
		return err
	})
	go func() { _ = p.wait() }() // Wait gets the same result.
}

// reap ends the stand-in of a process that could not be started.
func (p *Process) reap() {
	p.lifeline.Close()
	if p.cmd != nil {
		_ = p.cmd.Process.Kill()
		_ = p.wait()
	}
}

// Signal sends the process a signal, by way of its stand-in.
func (p *Process) Signal(number os.Signal) error { return p.cmd.Process.Signal(number) }

// Wait reaps the process, and returns its exit status, which is 128 plus the
// number of a signal that killed it. Until then it passes on the caller's
// signals and terminal, if the process is in the foreground.
func (p *Process) Wait() (int, error) {
	if terminal, err := console.ConsoleFromFile(p.io.Stdin); err == nil && p.lendsTerminal() {
		if err := terminal.SetRaw(); err != nil {
			return 0, err
		}
		defer func() { _ = terminal.Reset() }()
	}
	ended := make(chan error, 1)
	go func() { ended <- p.wait() }()
	for {
		select {
		case received := <-p.signals:
			_ = p.Signal(received) // It may just have ended.
		case err := <-ended:
			if p.cmd.ProcessState == nil {
				return 0, err
			}
			status, _ := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
			return utils.ExitStatus(unix.WaitStatus(status)), nil
		}
	}
}
