// Package sandbox starts, finds, joins, leaves and destroys sandboxes. A
// sandbox is one VM with its host processes.
//
// The first container of a sandbox owns the VM, and has the monitor as its
// stand-in. The other containers of its pod, and its sidecars, are members. No
// other package knows which of the two a container is.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// callPatience bounds a call to the guest. It is for a guest that hangs, and
// far beyond what a slow one needs.
const callPatience = 3 * time.Minute

// Sandbox is a sandbox, as one of its containers sees it.
type Sandbox struct {
	entry *state.Entry
	log   *Log
}

// Of returns the sandbox that a container runs in.
func Of(entry *state.Entry, log *Log) *Sandbox { return &Sandbox{entry: entry, log: log} }

// ID is the container's name in the guest.
func (s *Sandbox) ID() protocol.ContainerID { return protocol.ContainerID(s.entry.ID) }

// ReportKey names the container's report.
func (s *Sandbox) ReportKey() report.Key {
	return report.Key{Dir: s.entry.ReportDir, Root: string(s.entry.Root), ID: s.entry.ID}
}

// vm returns what is saved of the VM that the container runs in.
func (s *Sandbox) vm() (*state.VM, error) {
	if s.entry.VM != nil {
		return s.entry.VM, nil
	}
	owner, err := findOwner(s.entry.Root, s.entry.VMOwner)
	if err != nil {
		return nil, err
	}
	return owner.VM, nil
}

func findOwner(root state.Root, id string) (*state.Record, error) {
	owner, err := root.Load(id)
	if err != nil {
		return nil, fmt.Errorf("find the sandbox of container %s: %w", id, err)
	}
	defer owner.Close()
	// One that is paused still has a VM that runs.
	notStarted := []specs.ContainerState{specs.StateCreating, specs.StateCreated, specs.StateStopped}
	if owner.VM == nil || slices.Contains(notStarted, owner.CurrentStatus()) {
		return nil, fmt.Errorf("container %s is not the running sandbox of a pod or a sidecar; start it first", id)
	}
	return &owner.Record, nil
}

// dial connects to one of the sandbox's sockets.
func (s *Sandbox) dial(ctx context.Context, socket string) (*net.UnixConn, error) {
	owner := s.entry
	if owner.VMOwner != "" {
		var err error
		if owner, err = owner.Root.Open(owner.VMOwner); errors.Is(err, state.ErrNotExist) {
			return nil, protocol.ErrNotRunning
		} else if err != nil {
			return nil, err
		}
		defer owner.Close()
	}
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: owner.Path(socket)})
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
		s.log.Debugf("connect to %s: %v", socket, err)
		return nil, protocol.ErrNotRunning
	case err != nil:
		return nil, fmt.Errorf("reach the sandbox: %w", err)
	}
	return conn, nil
}

func (s *Sandbox) dialFileServer(ctx context.Context) (*fileserver.Client, error) {
	conn, err := s.dial(ctx, state.FileServerSocket)
	if err != nil {
		return nil, fmt.Errorf("reach the file server: %w", err)
	}
	return fileserver.NewClient(conn), nil
}

// Call makes a call to the sandbox's agent.
func Call[Request, Response any](ctx context.Context, s *Sandbox, method protocol.Method[Request, Response], request Request) (Response, error) {
	var none Response
	if s.entry.VM == nil && s.entry.Removed() {
		return none, protocol.ErrNotRunning // Its name in the guest may be another's by now.
	}
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return none, err
	}
	defer conn.Close()
	if err := protocol.Write(conn, protocol.Header{Kind: protocol.StreamRPC}); err != nil {
		return none, protocol.ErrNotRunning
	}
	return method.Call(ctx, conn, request)
}

// Ended tells whether a call failed because the container has just ended. Its
// stand-in then carries the outcome, a lost sandbox included.
func (s *Sandbox) Ended(ctx context.Context) bool {
	const exitPatience = 5 * time.Second
	return ctx.Err() == nil && s.entry.StandIn.AwaitExit(exitPatience)
}

// ConnectNetwork gives the guest its network, unless it has one already.
func (s *Sandbox) ConnectNetwork(ctx context.Context) error {
	vm := s.entry.VM
	if vm == nil {
		return s.confirmEgress(ctx)
	}
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
		return err
	}
	return monitor.Start(conn, network.JoinOptions{Resolvers: s.resolvers(), Pod: vm.PodResources != nil})
}
