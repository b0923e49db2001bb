package shim

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/containerd/console"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/pkg/shutdown"
	"github.com/containerd/containerd/protobuf"
	"github.com/containerd/containerd/runtime/v2/shim"
	"github.com/containerd/ttrpc"
	"github.com/opencontainers/cgroups"
	"google.golang.org/protobuf/types/known/emptypb"
)

// service is the task API for one container, or for all those of a pod. Its
// methods find their object, call it, and turn error classes into RPC codes.
type service struct {
	name     name
	daemon   daemon
	consoles consoles
	events   *eventQueue
	stopper  shutdown.Service

	mu sync.Mutex
	// containers holds nil for one that is being created, which takes a boot's
	// time and must not hold up the rest of the pod.
	containers map[string]*container
}

func newService(ctx context.Context, name name, daemon daemon, publisher shim.Publisher, stopper shutdown.Service) (*service, error) {
	// The bundle that holds this file may be gone before the pod is.
	address, err := shim.ReadAddress(addressFile)
	if err != nil {
		return nil, err
	}
	consoles, err := newConsoles()
	if err != nil {
		return nil, err
	}
	s := &service{
		name:       name,
		daemon:     daemon,
		consoles:   consoles,
		events:     newEventQueue(context.WithoutCancel(ctx), publisher),
		stopper:    stopper,
		containers: map[string]*container{},
	}
	stopper.RegisterCallback(func(ctx context.Context) error {
		return errors.Join(shim.RemoveSocket(address), s.events.flush(ctx), publisher.Close())
	})
	return s, nil
}

// RegisterTTRPC offers the service to the daemon.
func (s *service) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTaskService(server, s)
	return nil
}

// find returns a container and one of its processes, or an RPC error.
func (s *service) find(id, execID string) (*container, *tracked, error) {
	s.mu.Lock()
	c := s.containers[id]
	s.mu.Unlock()
	if c == nil {
		return nil, nil, errdefs.ToGRPCf(errdefs.ErrNotFound, "container %s", id)
	}
	p, err := c.process(execID)
	return c, p, errdefs.ToGRPC(err)
}

// act serves a request whose answer is empty.
func (s *service) act(id, execID string, action func(*container, *tracked) error) (*emptypb.Empty, error) {
	c, p, err := s.find(id, execID)
	if err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, errdefs.ToGRPC(action(c, p))
}

func (s *service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	s.mu.Lock()
	if _, taken := s.containers[r.ID]; taken {
		s.mu.Unlock()
		return nil, errdefs.ToGRPCf(errdefs.ErrAlreadyExists, "container %s", r.ID)
	}
	s.containers[r.ID] = nil
	s.mu.Unlock()

	c, err := s.createContainer(ctx, r)

	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		delete(s.containers, r.ID)
		return nil, errdefs.ToGRPC(err)
	}
	s.containers[r.ID] = c
	return &taskapi.CreateTaskResponse{Pid: uint32(c.init.Pid())}, nil
}

func (s *service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	if r.ExecID == "" {
		err = c.start(ctx)
	} else {
		err = c.startExec(ctx, p)
	}
	if err != nil {
		return nil, errdefs.ToGRPC(err)
	}
	return &taskapi.StartResponse{Pid: uint32(p.Pid())}, nil
}

func (s *service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	if r.ExecID != "" {
		err = c.deleteExec(ctx, p)
	} else if err = c.delete(ctx); err == nil {
		s.mu.Lock()
		delete(s.containers, r.ID)
		s.mu.Unlock()
	}
	if err != nil {
		return nil, errdefs.ToGRPC(err)
	}
	state := p.state()
	return &taskapi.DeleteResponse{Pid: state.pid, ExitStatus: state.exitStatus, ExitedAt: state.exitedAt}, nil
}

func (s *service) State(_ context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return c.describe(p, r.ExecID), nil
}

func (s *service) Wait(_ context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	_, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	<-p.ended
	state := p.state()
	return &taskapi.WaitResponse{ExitStatus: state.exitStatus, ExitedAt: state.exitedAt}, nil
}

// Pids lists the host processes that stand for the container's.
func (s *service) Pids(ctx context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	c, _, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	pids, err := c.init.Runtime().Ps(ctx, r.ID)
	if err != nil {
		return nil, errdefs.ToGRPC(err)
	}
	execIDs := c.execIDs()
	var response taskapi.PidsResponse
	for _, pid := range pids {
		info := &task.ProcessInfo{Pid: uint32(pid)}
		if id, ok := execIDs[pid]; ok {
			if info.Info, err = protobuf.MarshalAnyToProto(&runcoptions.ProcessDetails{ExecID: id}); err != nil {
				return nil, err
			}
		}
		response.Processes = append(response.Processes, info)
	}
	return &response, nil
}

func (s *service) Stats(ctx context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, _, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	stats, err := c.stats(ctx)
	if err != nil {
		return nil, errdefs.ToGRPC(err)
	}
	encoded, err := protobuf.MarshalAnyToProto(metrics(stats, c.oomKills.Load(), cgroups.IsCgroup2UnifiedMode()))
	if err != nil {
		return nil, err
	}
	return &taskapi.StatsResponse{Stats: encoded}, nil
}

func (s *service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, "", func(c *container, _ *tracked) error { return c.addExec(ctx, r) })
}

func (s *service) Pause(ctx context.Context, r *taskapi.PauseRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, "", func(c *container, _ *tracked) error { return c.pause(ctx) })
}

func (s *service) Resume(ctx context.Context, r *taskapi.ResumeRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, "", func(c *container, _ *tracked) error { return c.resume(ctx) })
}

func (s *service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, "", func(c *container, _ *tracked) error {
		if r.Resources == nil {
			return nil // Only annotations changed.
		}
		return c.init.Update(ctx, r.Resources)
	})
}

func (s *service) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, r.ExecID, func(c *container, p *tracked) error {
		if p == c.first {
			return c.kill(ctx, r.Signal, r.All)
		}
		return p.Kill(ctx, r.Signal, r.All)
	})
}

func (s *service) ResizePty(_ context.Context, r *taskapi.ResizePtyRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, r.ExecID, func(_ *container, p *tracked) error {
		return p.Resize(console.WinSize{Width: uint16(r.Width), Height: uint16(r.Height)})
	})
}

func (s *service) CloseIO(_ context.Context, r *taskapi.CloseIORequest) (*emptypb.Empty, error) {
	return s.act(r.ID, r.ExecID, func(_ *container, p *tracked) error {
		if stdin := p.Stdin(); stdin != nil {
			return stdin.Close()
		}
		return nil
	})
}

func (s *service) Checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) (*emptypb.Empty, error) {
	return s.act(r.ID, "", func(c *container, _ *tracked) error { return c.checkpoint(ctx, r) })
}

// Connect answers for a container that it does not know, too: the daemon calls
// it to learn whether the shim is alive.
func (s *service) Connect(_ context.Context, r *taskapi.ConnectRequest) (*taskapi.ConnectResponse, error) {
	response := &taskapi.ConnectResponse{ShimPid: uint32(os.Getpid())}
	if _, p, err := s.find(r.ID, ""); err == nil {
		response.TaskPid = uint32(p.Pid())
	}
	return response, nil
}

// Shutdown ends the shim, unless it still serves another container of the pod.
func (s *service) Shutdown(context.Context, *taskapi.ShutdownRequest) (*emptypb.Empty, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.containers) == 0 {
		s.stopper.Shutdown()
	}
	return &emptypb.Empty{}, nil
}
