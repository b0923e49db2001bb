package oci

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/containerd/console"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runc/libcontainer/utils"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// Launch describes a process to start in a container.
type Launch struct {
	Spec  *specs.Process
	First bool
	// Cgroup is a child of the container's cgroup to run in, if any.
	Cgroup string
	// Stdin, Stdout and Stderr are unused when Spec asks for a terminal.
	Stdin, Stdout, Stderr *os.File
	// Files are its descriptors from 3 on.
	Files []*os.File
	// BareNewlines keeps a terminal from turning LF into CR LF.
	BareNewlines bool
}

// Process is a started process.
type Process struct {
	inner     *libcontainer.Process
	container *Container
	// PID is its id outside of the container's namespace.
	PID int
	// Terminal is the master of its terminal, if it has one.
	Terminal *os.File
}

// Launch starts a process. A first process stops short of its program, until
// [Container.Start].
func (c *Container) Launch(launch Launch) (*Process, error) {
	inner, err := convertProcess(launch.Spec)
	if err != nil {
		return nil, err
	}
	inner.Init, inner.ExtraFiles = launch.First, launch.Files
	if launch.Cgroup != "" {
		inner.SubCgroupPaths = map[string]string{"": launch.Cgroup}
	}
	process := &Process{inner: inner, container: c}
	var receiving sync.WaitGroup
	var terminalErr error
	if launch.Spec.Terminal {
		var socket *os.File
		if socket, inner.ConsoleSocket, err = utils.NewSockPair("terminal"); err != nil {
			return nil, err
		}
		defer socket.Close()
		// The program of an exec already runs when Start returns.
		receiving.Go(func() { process.Terminal, terminalErr = receiveTerminal(socket, launch.BareNewlines) })
	} else {
		inner.Stdin, inner.Stdout, inner.Stderr = launch.Stdin, launch.Stdout, launch.Stderr
	}
	process.PID, err = children.launch(func() (int, error) {
		if err := c.inner.Start(inner); err != nil {
			return 0, err
		}
		return inner.Pid()
	})
	if inner.ConsoleSocket != nil {
		// Unlike a close, this ends the wait even if a child still has the socket.
		_ = unix.Shutdown(int(inner.ConsoleSocket.Fd()), unix.SHUT_WR)
		inner.ConsoleSocket.Close()
	}
	receiving.Wait()
	if err != nil {
		process.Terminal.Close()
		return nil, c.withExecveReason(err, launch)
	}
	if terminalErr != nil {
		process.Signal(unix.SIGKILL)
		_, _ = process.Wait()
		return nil, terminalErr
	}
	return process, nil
}

// receiveTerminal returns the master as a file that supports deadlines.
func receiveTerminal(socket *os.File, bareNewlines bool) (*os.File, error) {
	name, control := make([]byte, unix.PathMax), make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := unix.Recvmsg(int(socket.Fd()), name, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("receive the terminal: %w", err)
	}
	var fds []int
	if messages, err := unix.ParseSocketControlMessage(control[:size]); err == nil && len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // A failure leaves none.
	}
	if len(fds) != 1 {
		return nil, errors.New("the process sent no terminal")
	}
	fd := fds[0]
	if bareNewlines {
		err = console.ClearONLCR(uintptr(fd))
	}
	if err := errors.Join(err, unix.SetNonblock(fd, true)); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "terminal"), nil
}

// Wait reaps the process, and returns how it ended and what it used.
func (p *Process) Wait() (protocol.Exit, error) {
	state, err := p.inner.Wait()
	children.forget(p.PID)
	if state == nil {
		return protocol.Exit{}, err
	}
	exit := proc.ExitOf(unix.WaitStatus(state.Sys().(syscall.WaitStatus)))
	exit.CPUTime, exit.PeakMemory = state.UserTime()+state.SystemTime(), uint64(state.SysUsage().(*syscall.Rusage).Maxrss)<<10
	return exit, nil
}

func convertProcess(spec *specs.Process) (*libcontainer.Process, error) {
	affinity, err := configs.ConvertCPUAffinity(spec.ExecCPUAffinity)
	if err != nil {
		return nil, err
	}
	process := &libcontainer.Process{
		Args: spec.Args, Env: spec.Env, Cwd: spec.Cwd,
		UID: int(spec.User.UID), GID: int(spec.User.GID),
		NoNewPrivileges: &spec.NoNewPrivileges,
		Scheduler:       spec.Scheduler, IOPriority: spec.IOPriority, CPUAffinity: affinity,
	}
	for _, gid := range spec.User.AdditionalGids {
		process.AdditionalGroups = append(process.AdditionalGroups, int(gid))
	}
	if size := spec.ConsoleSize; size != nil {
		process.ConsoleWidth, process.ConsoleHeight = uint16(size.Width), uint16(size.Height)
	}
	if caps := spec.Capabilities; caps != nil {
		process.Capabilities = &configs.Capabilities{
			Bounding: caps.Bounding, Permitted: caps.Permitted, Effective: caps.Effective,
			Inheritable: caps.Inheritable, Ambient: caps.Ambient,
		}
	}
	for _, limit := range spec.Rlimits {
		resource, ok := rlimits[limit.Type]
		if !ok {
			return nil, fmt.Errorf("unknown rlimit %q", limit.Type)
		}
		process.Rlimits = append(process.Rlimits, configs.Rlimit{Type: resource, Soft: limit.Soft, Hard: limit.Hard})
	}
	return process, nil
}

var rlimits = map[string]int{
	"RLIMIT_AS": unix.RLIMIT_AS, "RLIMIT_CORE": unix.RLIMIT_CORE, "RLIMIT_CPU": unix.RLIMIT_CPU,
	"RLIMIT_DATA": unix.RLIMIT_DATA, "RLIMIT_FSIZE": unix.RLIMIT_FSIZE, "RLIMIT_LOCKS": unix.RLIMIT_LOCKS,
	"RLIMIT_MEMLOCK": unix.RLIMIT_MEMLOCK, "RLIMIT_MSGQUEUE": unix.RLIMIT_MSGQUEUE, "RLIMIT_NICE": unix.RLIMIT_NICE,
	"RLIMIT_NOFILE": unix.RLIMIT_NOFILE, "RLIMIT_NPROC": unix.RLIMIT_NPROC, "RLIMIT_RSS": unix.RLIMIT_RSS,
	"RLIMIT_RTPRIO": unix.RLIMIT_RTPRIO, "RLIMIT_RTTIME": unix.RLIMIT_RTTIME,
	"RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING, "RLIMIT_STACK": unix.RLIMIT_STACK,
}
