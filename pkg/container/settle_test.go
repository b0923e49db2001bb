package container

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// callListener plays a monitor. It hands an agent the calls, and agrees to connect the network.
type callListener struct{ net.Listener }

func (l callListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if header, _ := protocol.Read[protocol.Header](conn); header.Kind == protocol.StreamRPC {
			return conn, nil
		}
		// The caller sees a failure.
		_, _ = protocol.Read[protocol.Empty](conn)
		_ = protocol.Write(conn, protocol.Empty{})
		conn.Close()
	}
}

// withGuest makes the container "c", whose guest answers as answer does.
func withGuest(t *testing.T, status specs.ContainerState, answer func(ctx context.Context, method string) error) *Runtime {
	t.Helper()
	r, runtimeErr := NewRuntime(Options{Root: t.TempDir()})
	self, selfErr := hostproc.Identify(os.Getpid())
	entry, err := r.root.Claim(state.Container{ID: "c", Status: status, StandIn: self, Process: &specs.Process{}})
	check(t, errors.Join(runtimeErr, selfErr, err))
	sandbox, err := entry.OpenSandbox()
	check(t, err)
	defer sandbox.Close()
	sandbox.Sandbox = state.Sandbox{Format: state.Format, ID: "c", Revision: protocol.CurrentRevision}
	entry.Unlock()
	t.Cleanup(entry.Close)
	table := map[string]ttrpc.Method{}
	for _, method := range []protocol.Method[protocol.ContainerID, protocol.Empty]{protocol.Start, protocol.Pause, protocol.Resume} {
		method.Handle(table, func(ctx context.Context, _ protocol.ContainerID) (protocol.Empty, error) {
			return protocol.Empty{}, answer(ctx, string(method))
		})
	}
	server, serverErr := ttrpc.NewServer()
	listener, err := net.Listen("unix", entry.Path(state.MonitorSocket))
	check(t, errors.Join(serverErr, err, sandbox.Save()))
	server.RegisterService(protocol.Service, &ttrpc.ServiceDesc{Methods: table})
	go func() { _ = server.Serve(t.Context(), callListener{listener}) }()
	t.Cleanup(func() { server.Close() })
	return r
}

func load(t *testing.T, r *Runtime) *Container {
	t.Helper()
	c, err := r.Load("c")
	check(t, err)
	t.Cleanup(c.Close)
	return c
}

// changes has the change for a container of each status, and the call that settles it.
var changes = map[specs.ContainerState]struct {
	make     func(*Container, context.Context) error
	settling string
}{
	specs.StateCreated: {(*Container).Start, string(protocol.Start)},
	specs.StateRunning: {(*Container).Pause, string(protocol.Resume)},
	StatePaused:        {(*Container).Resume, string(protocol.Resume)},
}

func TestARefusedChangeLeavesTheStatus(t *testing.T) {
	for status, change := range changes {
		t.Run(string(status), func(t *testing.T) {
			t.Parallel()
			r := withGuest(t, status, func(context.Context, string) error { return errors.New("refused") })
			c := load(t, r)
			if err := change.make(c, t.Context()); err == nil || err.Error() != "refused" {
				t.Errorf("got %v", err)
			}
			if handle, saved := c.State().Status, load(t, r).State().Status; handle != status || saved != status || !c.entry.Settled() {
				t.Errorf("the handle says %s, and a new one %s", handle, saved)
			}
		})
	}
}

func TestAChangeThatWasCutOffIsSettled(t *testing.T) {
	for status, change := range changes {
		t.Run(string(status), func(t *testing.T) {
			ctx, cutOff := context.WithCancel(t.Context())
			defer cutOff()
			calls := make(chan string, 8)
			r := withGuest(t, status, func(call context.Context, method string) error {
				if calls <- method; ctx.Err() == nil {
					cutOff()
					<-call.Done()
				}
				return nil
			})
			c := load(t, r)
			if err := change.make(c, ctx); !errors.Is(err, context.Canceled) || c.State().Status != status {
				t.Fatalf("got %v, and the handle says %s", err, c.State().Status)
			}
			<-calls
			for range 2 {
				if got := load(t, r).State().Status; got != specs.StateRunning {
					t.Errorf("the container is %s", got)
				}
			}
			var later []string
			for len(calls) > 0 {
				later = append(later, <-calls)
			}
			if !slices.Equal(later, []string{change.settling}) {
				t.Errorf("the guest then got %v, want %s", later, change.settling)
			}
		})
	}
}
