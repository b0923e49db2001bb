package sandbox

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// Member is a container in its sandbox. It may outlast the sandbox, and its
// methods then fail with [protocol.ErrNotRunning].
type Member struct {
	entry *state.ContainerEntry
	log   *Log
}

// MemberOf returns the member that has this record.
func MemberOf(entry *state.ContainerEntry, log *Log) *Member { return &Member{entry: entry, log: log} }

func (m *Member) id() protocol.ContainerID { return protocol.ContainerID(m.entry.ID) }

func (m *Member) isFirst() bool { return m.entry.Joined == "" }

// ReportKey names the container's report.
func (m *Member) ReportKey() report.Key {
	return report.Key{Dir: m.entry.ReportDir, Root: string(m.entry.Root), ID: m.entry.ID}
}

// open returns the sandbox as it is now. The caller closes it.
func (m *Member) open() (*Sandbox, error) {
	entry, err := m.entry.OpenSandbox()
	if err == nil {
		if err = entry.Load(); err == nil && entry.Has(&m.entry.Container) {
			return &Sandbox{entry, m.log}, nil
		}
		entry.Close()
	}
	if err == nil || errors.Is(err, state.ErrNotExist) {
		err = protocol.ErrNotRunning
	}
	return nil, err
}

// with runs an action on the sandbox.
func (m *Member) with(action func(*Sandbox) error) error {
	if m.entry.Removed() {
		return protocol.ErrNotRunning // Its name in the guest may be another's by now.
	}
	s, err := m.open()
	if err != nil {
		return err
	}
	defer s.Close()
	if err = action(s); errors.Is(err, state.ErrNotExist) && !m.entry.Evicted() {
		return protocol.ErrNotRunning // What has been deleted is the first container, not this one.
	}
	return err
}

// change runs an action on the sandbox under its lock, and saves its record.
func (m *Member) change(ctx context.Context, action func(*Sandbox) error) error {
	return m.with(func(s *Sandbox) error {
		return s.locked(ctx, func() error { return s.Change(func() error { return action(s) }) })
	})
}

// ask is [call] for a member.
func ask[Request, Response any](ctx context.Context, m *Member, method protocol.Method[Request, Response], request Request) (response Response, err error) {
	err = m.with(func(s *Sandbox) error {
		response, err = call(ctx, s, method, request)
		return err
	})
	return response, err
}

func tell[Request any](ctx context.Context, m *Member, method protocol.Method[Request, protocol.Empty], request Request) error {
	_, err := ask(ctx, m, method, request)
	return err
}

// Start runs the program. Like Pause and Resume, it may be repeated.
func (m *Member) Start(ctx context.Context) error { return tell(ctx, m, protocol.Start, m.id()) }

// Pause freezes the container, and returns once its writes are on the host.
func (m *Member) Pause(ctx context.Context) error { return tell(ctx, m, protocol.Pause, m.id()) }

// Resume thaws the container.
func (m *Member) Resume(ctx context.Context) error { return tell(ctx, m, protocol.Resume, m.id()) }

// Signal signals the container's first process, or all of them.
func (m *Member) Signal(ctx context.Context, signal unix.Signal, all bool) error {
	return tell(ctx, m, protocol.Kill, protocol.KillRequest{Container: m.id(), Signal: int(signal), All: all})
}

// Stats reads the container's cgroup in the guest.
func (m *Member) Stats(ctx context.Context) (*cgroups.Stats, error) {
	stats, err := ask(ctx, m, protocol.Stats, m.id())
	return &stats.Cgroup, err
}

// AddUsage adds to a report what the container has used so far.
func (m *Member) AddUsage(ctx context.Context, to *report.Report) error {
	soFar, err := ask(ctx, m, protocol.Usage, m.id())
	if err == nil {
		report.AddUsage(to, soFar)
	}
	return err
}

// Ended tells whether a call failed because the container has just ended. Its
// stand-in then carries the outcome, a lost sandbox included.
func (m *Member) Ended(ctx context.Context) bool {
	const exitPatience = 5 * time.Second
	return ctx.Err() == nil && m.entry.StandIn.AwaitExit(exitPatience)
}

// ConnectNetwork gives the guest its network, unless it has one already.
func (m *Member) ConnectNetwork(ctx context.Context) error {
	return m.with(func(s *Sandbox) error {
		if !m.isFirst() {
			return s.confirmEgress(ctx)
		}
		options, err := s.joinOptions(m.entry.Rootfs)
		if err != nil {
			return err
		}
		return s.withMonitor(ctx, func(conn *net.UnixConn) error { return monitor.Start(conn, options) })
	})
}
