package container

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// callPatience bounds a call to the guest. It is for a guest that hangs,
	// and far beyond what a slow one needs.
	callPatience = 3 * time.Minute
	// firstUser starts a range above those of logins and user namespaces.
	firstUser = 0x7000_0000
)

// userFor returns the first of the two uids of the sandbox whose monitor has
// this pid. No process of a sandbox outlives its monitor for long, so no other
// sandbox has them.
func userFor(monitorPID int) int { return firstUser + 2*monitorPID }

func (c *Container) startMonitor(process *Process, io IO, journal *os.File) (*monitor.Pending, error) {
	files := monitor.Files{Journal: journal, Log: c.runtime.options.Log}
	var listenErr, fileListenErr, logErr error
	files.Listener, listenErr = c.listen(monitorSocket)
	defer files.Listener.Close()
	files.FileListener, fileListenErr = c.listen(fileServerSocket)
	defer files.FileListener.Close()
	if files.Log == nil {
		files.Log, logErr = c.openLog()
		defer files.Log.Close()
	}
	if err := errors.Join(listenErr, fileListenErr, logErr); err != nil {
		return nil, err
	}
	namespace := c.record.VM.NetworkNamespace
	pending, err := monitor.Prepare(files, namespace == "")
	if err != nil {
		return nil, err
	}
	if err := network.Enter(namespace, func() error { return process.start(pending.Cmd, io) }); err != nil {
		pending.Close()
		return nil, err
	}
	return pending, nil
}

func (c *Container) openLog() (*os.File, error) {
	return os.OpenFile(c.path(monitorLogFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// listen makes a socket for a helper to inherit, so that callers can connect
// at once, and wait in its queue instead of polling.
func (c *Container) listen(name string) (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: c.path(name)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

func (c *Container) configureMonitor(pending *monitor.Pending, n *creation) error {
	s, vm := n.settings, c.record.VM
	config := monitor.Config{
		Container: c.record.ID, Dir: c.dir.Name(), User: c.record.User,
		StandIn: standin.Config{Process: c.record.ProcessID, Terminal: c.record.Process.Terminal, Verdict: n.confinement != nil},
		VMM:     s.VMM, FirecrackerDir: s.FirecrackerDir, Machine: n.machine, BootTimeout: time.Duration(s.BootTimeout),
		DiskPath: vm.DiskPath, Filtered: vm.Egress.Filtered, Egress: vm.Egress.Allow,
		LogLevel: logrus.InfoLevel, LogJSON: c.runtime.options.LogJSON,
	}
	if s.WarmStart {
		config.TemplateDir = s.TemplateDir()
	}
	if n.confinement != nil {
		config.WallClock = n.confinement.WallClock
		if err := prepareScratchDir(s.ScratchDir()); err != nil {
			return err
		}
	}
	if s.Debug {
		config.LogLevel, config.ConsolePath = logrus.DebugLevel, filepath.Join(s.ConsoleDir(), c.record.ID+".log")
		if err := prepareConsoleDir(s.ConsoleDir()); err != nil {
			return err
		}
		logrus.Debugf("the guest's console is kept in %s", config.ConsolePath)
	}
	logrus.Debug("phase: monitor started")
	return pending.Configure(config)
}

// startStandIn starts the stand-in of an exec, or of a pod's further container.
func (c *Container) startStandIn(ctx context.Context, process *Process, io IO, journal *os.File) error {
	var streams []*os.File
	for range standin.Kinds {
		conn, err := c.dial(ctx, monitorSocket)
		if err != nil {
			return err
		}
		stream, err := conn.File()
		conn.Close()
		if err != nil {
			return err
		}
		defer stream.Close()
		streams = append(streams, stream)
	}
	config := standin.Config{Process: process.id, Terminal: process.terminal, Verdict: c.record.Profile != ""}
	cmd, err := standin.Command(config, c.record.User, journal, streams)
	if err != nil {
		return err
	}
	return process.start(cmd, io)
}

// dial connects to a socket of the container's sandbox.
func (c *Container) dial(ctx context.Context, socket string) (*net.UnixConn, error) {
	sandbox := c
	if c.record.Sandbox != "" {
		var err error
		if sandbox, err = c.runtime.open(c.record.Sandbox); err != nil {
			return nil, ErrNotRunning
		}
		defer sandbox.Close()
	}
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: sandbox.path(socket)})
	if err != nil {
		logrus.Debugf("connect to %s: %v", socket, err)
		return nil, ErrNotRunning
	}
	return conn, nil
}

func (c *Container) dialFileServer(ctx context.Context) (*fileserver.Client, error) {
	conn, err := c.dial(ctx, fileServerSocket)
	if err != nil {
		return nil, fmt.Errorf("reach the file server: %w", err)
	}
	return fileserver.NewClient(conn), nil
}

// call makes a call to the agent of the container's sandbox.
func call[Request, Response any](ctx context.Context, c *Container, method protocol.Method[Request, Response], request Request) (Response, error) {
	var none Response
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	conn, err := c.dial(ctx, monitorSocket)
	if err != nil {
		return none, err
	}
	defer conn.Close()
	if err := protocol.Write(conn, protocol.Header{Kind: protocol.StreamRPC}); err != nil {
		return none, ErrNotRunning
	}
	return method.Call(ctx, conn, request)
}

func (c *Container) guestID() protocol.ContainerID { return protocol.ContainerID(c.record.ID) }

// endedInGuest tells whether a call failed because the container has just
// ended. Its stand-in then carries the outcome, a lost sandbox included.
func (c *Container) endedInGuest(ctx context.Context) bool {
	const exitPatience = 5 * time.Second
	return ctx.Err() == nil && c.record.StandIn.AwaitExit(exitPatience)
}
