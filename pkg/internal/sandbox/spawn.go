package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/hostsocket"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// filesVariable tells a stand-in how many of its descriptors are meant for it.
const filesVariable = "CSBX_FILES"

// StandIn describes the host's process for a guest process.
type StandIn struct {
	standin.Config
	Files standin.Files
	// Start gives the command its stdio, and starts it.
	Start func(*exec.Cmd) error
}

// AddStandIn starts the stand-in of an exec, in the container's cgroup. The
// caller commits it once the guest has started the process, and closes it.
func (s *Sandbox) AddStandIn(ctx context.Context, standIn StandIn) (*standin.Pending, error) {
	pending, err := s.startStandIn(ctx, standIn)
	if err != nil {
		return nil, err
	}
	if err := s.joinCgroup(pending.Cmd.Process.Pid); err != nil {
		pending.Close()
		return nil, err
	}
	return pending, nil
}

func (s *Sandbox) startStandIn(ctx context.Context, standIn StandIn) (*standin.Pending, error) {
	var streams []*os.File
	for range standin.Kinds {
		conn, err := s.dial(ctx, state.MonitorSocket)
		if err != nil {
			return nil, err
		}
		stream, err := conn.File()
		conn.Close()
		if err != nil {
			return nil, err
		}
		defer stream.Close()
		streams = append(streams, stream)
	}
	pending, err := standin.Prepare(standIn.Config, s.entry.User, standIn.Files, streams)
	if err != nil {
		return nil, err
	}
	if _, err := s.spawn(pending.Cmd, standIn, ""); err != nil {
		pending.Close()
		return nil, err
	}
	return pending, nil
}

// spawn starts a stand-in in a network namespace, or with "" in the caller's.
// It gets the container's oom_score_adj and none of the caller's CPU affinity,
// and a monitor's helpers inherit both.
func (s *Sandbox) spawn(cmd *exec.Cmd, standIn StandIn, namespace string) (pid int, err error) {
	cmd.Env = append(cmd.Env, fmt.Sprintf("%s=%d", filesVariable, 3+len(cmd.ExtraFiles)))
	start := func() error {
		var all unix.CPUSet
		all.Fill()
		if err := unix.SchedSetaffinity(0, &all); err != nil {
			return fmt.Errorf("reset the CPU affinity: %w", err)
		}
		return hostproc.WithHugePages(false, func() error { return standIn.Start(cmd) })
	}
	// Either way on a thread of its own, so that the caller's stay as they are.
	if namespace == "" {
		err = thread.Dispose(start)
	} else {
		err = network.Enter(namespace, start)
	}
	if err != nil {
		return 0, err
	}
	return cmd.Process.Pid, s.adjustOOMScore(cmd.Process.Pid)
}

func (s *Sandbox) adjustOOMScore(pid int) error {
	score := s.entry.Process.OOMScoreAdj
	if score == nil {
		return nil // The specification says to leave it as it is.
	}
	err := os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte(strconv.Itoa(*score)), 0)
	if errors.Is(err, fs.ErrPermission) {
		// As where the host is itself a container. The guest can still honour it.
		s.Note(fmt.Sprintf("the oom_score_adj of %d holds in the guest only, since lowering it on the host takes CAP_SYS_RESOURCE", *score))
	} else if err != nil {
		return fmt.Errorf("set oom_score_adj to %d, which must be from -1000 to 1000: %w", *score, err)
	}
	return nil
}

// RunHelper does the work of a stand-in or a helper and exits, if this process
// was started as one. Otherwise it returns at once.
func RunHelper() {
	var main func() int
	switch name := os.Args[0]; {
	case name == monitor.ProgramName:
		main = monitor.Main
	case name == standin.ProgramName:
		main = standin.Main
	case name == hostsocket.ProgramName:
		main = hostsocket.Main
	case name == "/proc/self/exe" && len(os.Args) == 2 && os.Args[1] == monitor.FileServerProgramName:
		if err := fileserver.Main(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	default:
		return
	}
	if err := closeLeaked(); err != nil {
		fmt.Fprintln(os.Stderr, os.Args[0], "is started only by csbx-runtime:", err)
		os.Exit(standin.StatusLost)
	}
	os.Exit(main())
}

// closeLeaked closes what the caller's program left open across exec, since
// someone may wait for the end of such a pipe.
func closeLeaked() error {
	meant, err := strconv.Atoi(os.Getenv(filesVariable))
	if err != nil {
		return fmt.Errorf("%s is not set", filesVariable)
	}
	return confine.CloseInherited(meant)
}
