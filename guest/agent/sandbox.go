package main

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/loopdisk"
	"github.com/csbx/csbx/guest/internal/memlimit"
	"github.com/csbx/csbx/guest/internal/netconf"
	"github.com/csbx/csbx/guest/internal/share"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const relayPath = "/bin/relay"

var errRelayEnded = errors.New("the file relay ended")

// sandbox is the state of the guest.
type sandbox struct {
	host          ports
	session       atomic.Pointer[yamux.Session]
	share         *share.Relay
	shareAttached chan struct{}
	watcher       *events.Watcher
	network       *netconf.Stack
	standIns      standIns
	storage       storage
	disks         loopdisk.Disks
	ceiling       *memlimit.Ceiling
	sockets       hostSockets
	warnings      warnings
	flushing      sync.Mutex
	// losses counts the flushes that a full disk has failed.
	losses atomic.Int64
	// claims has a channel for the id of each member, which is closed when the id is free.
	claims sync.Map
	// detached is nil but between Detach and Attach.
	detached atomic.Pointer[detachment]

	mu         sync.Mutex // Guards the fields below.
	containers map[protocol.ContainerID]*container
	// first is the container whose stand-in owns the VM. It holds the network
	// namespace, and the others end with it.
	first *container
}

func newSandbox(host ports) (*sandbox, error) {
	s := &sandbox{
		host:          host,
		shareAttached: make(chan struct{}),
		warnings:      warnings{calls: map[*protocol.Warnings]bool{}},
		containers:    map[protocol.ContainerID]*container{},
	}
	logrus.AddHook(&s.warnings)
	s.network = netconf.New(s.openStream)
	var err error
	if s.share, err = share.Start(relayPath, s.reportFullShare); err != nil {
		return nil, err
	}
	if s.watcher, err = events.Start(); err != nil {
		return nil, err
	}
	s.ceiling, err = memlimit.New()
	return s, err
}

func (s *sandbox) methods() map[string]ttrpc.Method {
	table := map[string]ttrpc.Method{}
	protocol.Hello.Handle(table, hello)
	protocol.SyncClock.Handle(table, syncClock)
	protocol.RaiseKernelLimits.Handle(table, raiseKernelLimits)
	protocol.ConfigureNetwork.Handle(table, done(s.configureNetwork))
	protocol.Create.Handle(table, warned(&s.warnings, s.createInTurn))
	protocol.Start.Handle(table, done(s.byID((*container).start)))
	protocol.Pause.Handle(table, done(s.byID((*container).pause)))
	protocol.Resume.Handle(table, done(s.byID((*container).resume)))
	protocol.Exec.Handle(table, warned(&s.warnings, s.exec))
	protocol.Kill.Handle(table, done(s.kill))
	protocol.Update.Handle(table, done(s.update))
	protocol.ExpectMemory.Handle(table, done(func(context.Context, protocol.Empty) error { return memlimit.Expect() }))
	protocol.AwaitMemory.Handle(table, done(func(ctx context.Context, mib int64) error { return s.ceiling.Raise(ctx, mib<<20) }))
	protocol.Stats.Handle(table, s.stats)
	protocol.Usage.Handle(table, s.usage)
	protocol.Detach.Handle(table, s.detach)
	protocol.Attach.Handle(table, done(s.attach))
	return table
}

// done adapts a handler that has nothing to say but whether it worked.
func done[Request any](handler func(context.Context, Request) error) func(context.Context, Request) (protocol.Empty, error) {
	return func(ctx context.Context, request Request) (protocol.Empty, error) {
		return protocol.Empty{}, handler(ctx, request)
	}
}

func (s *sandbox) byID(action func(*container, context.Context) error) func(context.Context, protocol.ContainerID) error {
	return func(ctx context.Context, id protocol.ContainerID) error {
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
}

func (s *sandbox) find(id protocol.ContainerID) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		return c, nil
	}
	return nil, protocol.ErrNotRunning
}

func (s *sandbox) all() []*container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.containers))
}

func (s *sandbox) owner() *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first
}

// createInTurn waits for an earlier member of the same id to be wound up. The host
// frees the id as soon as that one's stand-in has been killed.
func (s *sandbox) createInTurn(ctx context.Context, request protocol.CreateRequest) error {
	if s.owner() == nil {
		return s.create(ctx, request)
	}
	id, freed := request.Container, make(chan struct{})
	for {
		earlier, taken := s.claims.LoadOrStore(id, freed)
		if !taken {
			break
		}
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	err := s.create(ctx, request)
	created, _ := s.find(id) // One that has ended already is not found.
	go func() {
		if err == nil && created != nil {
			<-created.ended
		}
		s.claims.Delete(id)
		close(freed)
	}()
	return err
}

func (s *sandbox) exec(ctx context.Context, request protocol.ExecRequest) error {
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	return c.exec(ctx, request)
}

func (s *sandbox) kill(_ context.Context, request protocol.KillRequest) error {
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

func (s *sandbox) update(_ context.Context, request protocol.UpdateRequest) error {
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	return c.oci.Update(request.Resources)
}

func (s *sandbox) stats(_ context.Context, id protocol.ContainerID) (protocol.StatsResponse, error) {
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

func (s *sandbox) configureNetwork(_ context.Context, network protocol.Network) error {
	first := s.owner()
	if first == nil {
		return protocol.ErrNotRunning
	}
	return s.network.Apply(first.network, network)
}

func (s *sandbox) openStream(kind protocol.StreamKind) (net.Conn, error) {
	return protocol.OpenStream(s.session.Load(), protocol.Header{Kind: kind})
}

// reportFullShare tells the containers that mount an export that the file
// server refused a write to it.
func (s *sandbox) reportFullShare(id fileshare.ExportID, pid int) {
	for _, c := range s.all() {
		if destination, ok := c.destinations[id]; ok {
			event := s.watcher.Describe(pid)
			event.Kind, event.Detail = protocol.EventDisk, destination
			c.watch.Emit(event)
		}
	}
}
