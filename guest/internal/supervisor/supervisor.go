// Package supervisor takes a sandbox's containers through their lives, from the
// creation to the hand-over of the exit.
package supervisor

import (
	"cmp"
	"context"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/aslr"
	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/inspect"
	"github.com/csbx/csbx/guest/internal/memlimit"
	"github.com/csbx/csbx/guest/internal/mounts"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/process"
	"github.com/csbx/csbx/guest/internal/share"
	"github.com/csbx/csbx/guest/internal/socketrelay"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const relayPath = "/bin/relay"

// Supervisor has the containers of the guest.
type Supervisor struct {
	// Files and Sockets lead to the host's.
	Files   *share.Relay
	Sockets socketrelay.Listeners
	// BeforeEnd is called before the exit that ends the sandbox is sent.
	BeforeEnd func()

	mounts   *mounts.Sources
	watcher  *events.Watcher
	standIns process.StandIns
	aslr     aslr.Setting
	flushing sync.Mutex
	// losses counts the flushes that a full disk has failed.
	losses atomic.Int64
	// claims has a channel for the id of each member, which is closed when the id is free.
	claims sync.Map
	// detached is nil but between Detach and Attach.
	detached atomic.Pointer[detachment]

	mu         sync.Mutex // Guards the fields below.
	containers map[protocol.ContainerID]*container
	// leaving has those that can no longer be found, and have yet to hand their exits over.
	leaving map[*container]bool
	// first is the container whose stand-in owns the VM. It holds the network
	// namespace, and the others end with it.
	first *container
}

// New starts the file relay, and begins to watch the kernel and to reap children.
func New() (s *Supervisor, err error) {
	s = &Supervisor{watcher: events.New(), containers: map[protocol.ContainerID]*container{}, leaving: map[*container]bool{}}
	if s.Files, err = share.Start(relayPath, s.reportFullShare); err != nil {
		return nil, err
	}
	s.mounts = mounts.NewSources(s.Files)
	oci.ReapStrays()
	return s, s.watcher.Listen()
}

// Start lets a container's command run, or a clone go on.
func (s *Supervisor) Start(ctx context.Context, id protocol.ContainerID) error {
	return s.change(ctx, id, (*container).start)
}

// Pause freezes a container, with all that it wrote on the host.
func (s *Supervisor) Pause(ctx context.Context, id protocol.ContainerID) error {
	return s.change(ctx, id, func(c *container, ctx context.Context) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.pause(ctx)
	})
}

// Resume undoes Pause.
func (s *Supervisor) Resume(ctx context.Context, id protocol.ContainerID) error {
	return s.change(ctx, id, (*container).resume)
}

func (s *Supervisor) change(ctx context.Context, id protocol.ContainerID, action func(*container, context.Context) error) error {
	c, err := s.find(id)
	if err != nil {
		return err
	}
	c.changing.Lock()
	defer c.changing.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	return action(c, ctx)
}

func (s *Supervisor) find(id protocol.ContainerID) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		return c, nil
	}
	return nil, protocol.ErrNotRunning
}

func (s *Supervisor) all() []*container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.containers))
}

func (s *Supervisor) owner() *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first
}

// Kill signals a container's first process, or all.
func (s *Supervisor) Kill(_ context.Context, request protocol.KillRequest) error {
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	if request.All {
		return c.oci.SignalAll(unix.Signal(request.Signal))
	}
	c.init.Signal(unix.Signal(request.Signal))
	return nil
}

// Update changes a container's limits.
func (s *Supervisor) Update(_ context.Context, request protocol.UpdateRequest) error {
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	return c.oci.Update(request.Resources)
}

// Stats reads a container's cgroup.
func (s *Supervisor) Stats(_ context.Context, id protocol.ContainerID) (protocol.StatsResponse, error) {
	c, err := s.find(id)
	if err != nil {
		return protocol.StatsResponse{}, err
	}
	stats, err := c.oci.Stats()
	if err != nil {
		return protocol.StatsResponse{}, err
	}
	// An engine would show the host's memory in place of no limit.
	stats.MemoryStats.Usage.Limit = min(stats.MemoryStats.Usage.Limit, uint64(memlimit.Bytes()))
	return protocol.StatsResponse{Cgroup: *stats}, nil
}

// Usage returns a container's figures so far.
func (s *Supervisor) Usage(_ context.Context, id protocol.ContainerID) (protocol.Exit, error) {
	c, err := s.find(id)
	if err != nil {
		return protocol.Exit{}, err
	}
	return c.runs.Usage(), nil
}

// Inspect is an [inspect.Finder].
func (s *Supervisor) Inspect(id protocol.ContainerID) (inspect.Container, error) {
	c, err := s.find(id)
	if err != nil {
		return inspect.Container{}, err
	}
	return inspect.Container{Container: c.oci, InitPID: c.init.PID, Overlaid: c.mounts.Overlaid, Sync: s.Files.Sync}, nil
}

// Keep has a container's changes sent at its end.
func (s *Supervisor) Keep(id protocol.ContainerID, keeper *inspect.Keeper) error {
	c, err := s.find(id)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	c.keeper = keeper
	return nil
}

// NetworkNamespace returns the sandbox's, or nil before its first container.
func (s *Supervisor) NetworkNamespace() *os.File {
	if first := s.owner(); first != nil {
		return first.network
	}
	return nil
}

// reportFullShare tells the containers that mount an export that the file
// server refused a write to it.
func (s *Supervisor) reportFullShare(id fileshare.ExportID, pid int, command string) {
	for _, c := range s.all() {
		if destination, ok := c.mounts.Destinations[id]; ok {
			event := events.Describe(pid)
			event.Kind, event.Detail, event.Command = protocol.EventDisk, destination, cmp.Or(event.Command, command)
			c.runs.Watch().Emit(event)
		}
	}
}
