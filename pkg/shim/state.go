package shim

import (
	"sync"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// tracked is a process, and its state as of its last change. containerd's own
// accessors wait for a verb that is under way, which here can wait for a guest,
// and the daemon gives State 2 s.
type tracked struct {
	process.Process
	// streams are as the client named them.
	streams stdio.Stdio
	// logger is that of an exec.
	logger *readiness
	// ended is closed once the state is the last.
	ended chan struct{}

	mu   sync.Mutex
	last processState
}

type processState struct {
	status     task.Status
	pid        uint32
	exitStatus uint32
	exitedAt   *timestamppb.Timestamp
}

func track(p process.Process, streams stdio.Stdio) *tracked {
	t := &tracked{Process: p, streams: streams, ended: make(chan struct{})}
	t.note(task.Status_CREATED)
	return t
}

// note records a change that has been made.
func (t *tracked) note(status task.Status) processState {
	state := processState{status, uint32(t.Pid()), uint32(t.ExitStatus()), timestamppb.New(t.ExitedAt())}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.last.status != task.Status_STOPPED {
		if t.last = state; status == task.Status_STOPPED {
			close(t.ended)
		}
	}
	return t.last
}

func (t *tracked) state() processState {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.last
}

// describe answers State for one of the container's processes.
func (c *container) describe(p *tracked, execID string) *taskapi.StateResponse {
	state := p.state()
	if first := c.first.state().status; state.status != task.Status_STOPPED && (first == task.Status_PAUSED || first == task.Status_PAUSING) {
		state.status = first
	}
	return &taskapi.StateResponse{
		ID:         p.ID(),
		ExecID:     execID,
		Bundle:     c.init.Bundle,
		Pid:        state.pid,
		Status:     state.status,
		Stdin:      p.streams.Stdin,
		Stdout:     p.streams.Stdout,
		Stderr:     p.streams.Stderr,
		Terminal:   p.streams.Terminal,
		ExitStatus: state.exitStatus,
		ExitedAt:   state.exitedAt,
	}
}
