// Package monitor is the long-lived host process of a sandbox. It starts the
// VM and its helpers, stands in for the first container's process, and leads
// other host processes to the guest.
//
// It is PID 1 of a pid namespace that holds the helpers, so however it ends,
// the kernel ends them, and does so before the engine learns of its exit.
package monitor

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// causePatience is how long a failure of the guest's streams may wait for the
// death of a helper to explain it.
const causePatience = 3 * time.Second

type monitor struct {
	config   Config
	recorder *report.Recorder
	files    *fileserver.Server
	network  *network.Network
	vm       vmm.VM
	// disk is the file behind the VM's disk, if it has one.
	disk    *os.File
	standIn *standin.StandIn
	// link is replaced for each checkpoint, while no stream is open.
	link     atomic.Pointer[link]
	streams  streamTracker
	revision protocol.Revision
	// lost takes the first reason for which the sandbox cannot go on.
	lost chan error
	// committed is closed when the container has been created.
	committed <-chan struct{}
	// saved takes the exit of a container that a checkpoint has ended.
	saved     chan protocol.Exit
	wallClock *wallClock
}

// link is the control port, and the session on it.
type link struct {
	port    *os.File
	session *yamux.Session
}

func run(self *helper.Self, config Config) error {
	listeners, err := self.Listeners()
	if err != nil {
		return err
	}
	stdio, err := standin.TakeStdio()
	if err != nil {
		return err
	}
	config.logTo(self.Files.One(helper.Log))
	m := &monitor{
		config:    config,
		recorder:  report.NewRecorder(self.Files.One(helper.Journal)),
		lost:      make(chan error, 1),
		committed: self.Committed,
		saved:     make(chan protocol.Exit, 1),
		wallClock: newWallClock(config.WallClock),
	}
	m.standIn = standin.New(config.StandIn, stdio, m.recorder)
	err = m.setUp(self)
	answer := resultOf(err)
	answer.Revision = m.revision
	_ = protocol.Write(self.Link, answer) // The end of the creator ends the monitor.
	if err != nil {
		return helper.Status(standin.StatusLost)
	}
	go m.serveHost(listeners[0])
	go m.serveGuest(m.link.Load().session)
	go func() { m.lose(m.vm.Process().Err()) }()
	go func() { m.lose(m.awaitFileServer()) }()

	exit, err := m.await()
	if err != nil {
		logrus.Errorf("the sandbox of %s was lost: %v", m.config.Container, err)
	}
	logrus.Debug("phase: container exited")
	m.network.Flush()
	return helper.Status(m.standIn.Conclude(exit, err))
}

// await returns how the first container ended.
func (m *monitor) await() (protocol.Exit, error) {
	type outcome struct {
		exit protocol.Exit
		err  error
	}
	ended := make(chan outcome, 1)
	go func() {
		exit, err := m.standIn.Run(m.link.Load().session.Open)
		ended <- outcome{exit, err}
	}()
	select {
	case err := <-m.lost:
		return protocol.Exit{}, err
	case exit := <-m.saved:
		return exit, nil
	case <-m.wallClock.overdue:
		m.recorder.Event(protocol.Event{Kind: protocol.EventWallClock, Detail: m.config.WallClock.String()})
		return protocol.Exit{}, errors.New("the guest did not stop at its wall-clock limit")
	case r := <-ended:
		if r.err != nil {
			select {
			case r.err = <-m.lost:
			case <-time.After(causePatience):
			}
		}
		return r.exit, r.err
	}
}

// awaitFileServer returns why the file server ended.
func (m *monitor) awaitFileServer() error {
	if err := m.files.Wait(); err != nil {
		return err
	}
	// The stream also closes when the VMM ends, which says more.
	select {
	case <-m.vm.Process().Done():
		return m.vm.Process().Err()
	case <-time.After(causePatience):
		return errors.New("the guest closed its file stream")
	}
}

func (m *monitor) lose(err error) {
	select {
	case m.lost <- err:
	default:
	}
}

func (m *monitor) openStream(kind protocol.StreamKind) (net.Conn, error) {
	return protocol.OpenStream(m.link.Load().session, protocol.Header{Kind: kind})
}

// call makes a call to the agent, once no checkpoint is being made.
func call[Request, Response any](ctx context.Context, m *monitor, method protocol.Method[Request, Response], request Request) (Response, error) {
	defer m.streams.add(protocol.StreamRPC)()
	return callNow(ctx, m, method, request)
}

func callNow[Request, Response any](ctx context.Context, m *monitor, method protocol.Method[Request, Response], request Request) (Response, error) {
	stream, err := m.openStream(protocol.StreamRPC)
	if err != nil {
		var none Response
		return none, err
	}
	return method.Call(ctx, stream, request)
}
