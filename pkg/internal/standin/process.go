package standin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// ErrEnded is for a stand-in that ended while its guest process was being started.
var ErrEnded = errors.New("the host process for this container or exec has ended")

// Files are those that some stand-ins have beside their streams.
type Files struct {
	// Journal is for a container's first process.
	Journal *os.File
	// Report takes the result of an exec.
	Report *os.File
}

// Launch describes a stand-in that is a process of its own.
type Launch struct {
	Config Config
	// User is the sandbox's uid.
	User  int
	Files Files
	// Dial connects to the monitor's socket.
	Dial func() (*net.UnixConn, error)
	// Beside is set for a sidecar, and is the monitor whose network it joins.
	Beside hostproc.Process
}

type arguments struct {
	Config Config
	User   int
}

var program = helper.Register(helper.StandIn, run)

// Pending is a stand-in whose guest process is still being started. It ends by
// itself if its creator dies before Commit, since nothing else would ever start that
// process or end the wait for it.
type Pending struct {
	*helper.Process
	confined chan struct{}
}

// Start starts a stand-in. The caller commits it once the guest has started the
// process, and closes it.
func Start(options helper.Options, launch Launch) (_ *Pending, err error) {
	files := helper.Files{helper.Journal: {launch.Files.Journal}, helper.Report: {launch.Files.Report}}
	for range Kinds {
		conn, err := launch.Dial()
		if err != nil {
			return nil, err
		}
		stream, err := conn.File()
		if conn.Close(); err != nil {
			return nil, err
		}
		defer stream.Close()
		files[helper.Stream] = append(files[helper.Stream], stream)
	}
	if launch.Beside.PID != 0 {
		// Engines take a sidecar's namespaces for the container's, and may hand them to one
		// on runc, so none may be the host's.
		options.Namespaces = unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
		if options.Network, err = os.Open(fmt.Sprintf("/proc/%d/ns/net", launch.Beside.PID)); err != nil {
			return nil, protocol.ErrNotRunning
		}
		defer options.Network.Close()
		if ended, err := launch.Beside.Ended(0); ended || err != nil {
			return nil, cmp.Or(err, protocol.ErrNotRunning) // The pid may be another's by now.
		}
	}
	process, err := program.Start(options, arguments{launch.Config, launch.User}, files)
	if err != nil {
		return nil, err
	}
	return &Pending{process, make(chan struct{})}, nil
}

// Watch returns a context that ends with [ErrEnded] when the stand-in does. Before it
// is committed, only a failure ends one. It may be called once.
func (p *Pending) Watch(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		// It sends one byte, and Close ends this too.
		if _, err := p.Link.Read(make([]byte, 1)); err == nil {
			close(p.confined)
			_, _ = p.Link.Read(make([]byte, 1))
		}
		cancel(ErrEnded)
	}()
	return ctx, func() { cancel(nil) }
}

// AwaitConfined returns once the stand-in has left the host's mounts. ctx is from [Pending.Watch].
func (p *Pending) AwaitConfined(ctx context.Context) error {
	select {
	case <-p.confined:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Close ends a stand-in that was not committed, and the process of one that has
// [Config.EndsWithCaller]. A nil one is closed already.
func (p *Pending) Close() {
	if p != nil {
		p.Process.Close()
	}
}

func run(self *helper.Self, args arguments) error {
	var recorder *report.Recorder
	if journal := self.Files.One(helper.Journal); journal != nil {
		recorder = report.NewRecorder(journal)
	}
	s := New(args.Config, Stdio{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}, recorder)
	s.files.Report = self.Files.One(helper.Report)
	if err := self.Confine(helper.Identity{Sandbox: args.User}); err != nil {
		return helper.Status(s.Conclude(protocol.Exit{}, err))
	}
	_, _ = self.Link.Write([]byte{0}) // The end of the creator ends the stand-in.
	if s.config.EndsWithCaller {
		go func() {
			self.AwaitParentExit()
			<-s.connected
			s.send(protocol.Command{Signal: int(unix.SIGKILL)})
		}()
	}
	streams := self.Files[helper.Stream]
	exit, lost := s.Run(func() (net.Conn, error) {
		next := streams[0]
		streams = streams[1:]
		return helper.UnixConn(next)
	})
	if lost == nil {
		// Or the creator would take a quick process's end for a failure to start it.
		<-self.Committed
	}
	return helper.Status(s.Conclude(exit, lost))
}
