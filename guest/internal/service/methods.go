package service

import (
	"context"

	"github.com/containerd/ttrpc"

	"github.com/csbx/csbx/guest/internal/hostsync"
	"github.com/csbx/csbx/pkg/protocol"
)

func (s *service) methods() map[string]ttrpc.Method {
	table, containers := map[string]ttrpc.Method{}, s.containers
	protocol.Hello.Handle(table, hostsync.Hello)
	protocol.SyncClock.Handle(table, hostsync.SyncClock)
	protocol.RaiseKernelLimits.Handle(table, hostsync.RaiseKernelLimits)
	protocol.ConfigureNetwork.Handle(table, done(s.configureNetwork))
	protocol.Create.Handle(table, warned(&s.warnings, s.create))
	protocol.Start.Handle(table, done(containers.Start))
	protocol.Pause.Handle(table, done(containers.Pause))
	protocol.Resume.Handle(table, done(containers.Resume))
	protocol.Exec.Handle(table, warned(&s.warnings, containers.Exec))
	protocol.Kill.Handle(table, done(containers.Kill))
	protocol.Update.Handle(table, done(containers.Update))
	protocol.ProvideMemory.Handle(table, done(func(_ context.Context, wanted protocol.Memory) error { return s.memory.Provide(wanted) }))
	protocol.Stats.Handle(table, containers.Stats)
	protocol.Usage.Handle(table, containers.Usage)
	protocol.Detach.Handle(table, containers.Detach)
	protocol.Attach.Handle(table, done(func(ctx context.Context, request protocol.AttachRequest) error {
		return containers.Attach(ctx, request.Clone, s.attachFiles)
	}))
	return table
}

// done adapts a handler that has nothing to say but whether it worked.
func done[Request any](handler func(context.Context, Request) error) func(context.Context, Request) (protocol.Empty, error) {
	return func(ctx context.Context, request Request) (protocol.Empty, error) {
		return protocol.Empty{}, handler(ctx, request)
	}
}

func (s *service) create(ctx context.Context, request protocol.CreateRequest) error {
	select {
	case <-s.filesAttached:
		return s.containers.Create(ctx, request)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *service) configureNetwork(_ context.Context, network protocol.Network) error {
	namespace := s.containers.NetworkNamespace()
	if namespace == nil {
		return protocol.ErrNotRunning
	}
	return s.network.Apply(namespace, network)
}
