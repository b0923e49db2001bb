package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/process"
	"github.com/csbx/csbx/pkg/protocol"
)

// settlePatience is well within the host's wait for an answer, so that a guest
// that gives up can still say so, and go on.
const settlePatience = time.Minute

// detachment is what lies between Detach and Attach. All that time the
// container is frozen and its lock is held, so it neither ends nor takes an exec.
type detachment struct {
	container *container
	wasPaused bool
	// streams takes those of the next stand-in.
	streams       map[protocol.StreamKind]chan net.Conn
	resumeStandIn func(streams map[protocol.StreamKind]net.Conn, clone bool)
	releaseFiles  func()
}

// Detach parts the guest from its host, so that it can be saved. It returns the
// container's figures so far.
func (s *Supervisor) Detach(ctx context.Context, _ protocol.Empty) (protocol.Exit, error) {
	c := s.owner()
	if c == nil {
		return protocol.Exit{}, protocol.ErrNotRunning
	}
	d := &detachment{container: c, streams: map[protocol.StreamKind]chan net.Conn{}}
	for _, kind := range process.StreamKinds {
		d.streams[kind] = make(chan net.Conn, 1)
	}
	ctx, cancel := context.WithTimeout(ctx, settlePatience)
	defer cancel()
	c.mu.Lock()
	if err := d.settle(ctx); err != nil {
		return protocol.Exit{}, errors.Join(err, d.release(false))
	}
	// There is no way back from here but through a new session.
	if err := s.Files.Detach(); err != nil {
		return protocol.Exit{}, err // The relay has gone, and the agent follows.
	}
	// Later, a limit that is met would hold the clock until its event is sent.
	usage := c.runs.Usage()
	d.resumeStandIn = c.init.StandIn.Suspend()
	s.detached.Store(d)
	return usage, nil
}

// IsDetached tells whether the guest is between Detach and Attach.
func (s *Supervisor) IsDetached() bool { return s.detached.Load() != nil }

// AttachStream takes a stream of a stand-in's. For the process stream it may return
// only when that ends.
func (s *Supervisor) AttachStream(header protocol.Header, stream net.Conn) {
	if d := s.detached.Load(); d != nil {
		d.streams[header.Kind] <- stream
	} else {
		s.standIns.Attach(header, stream)
	}
}

// settle brings the container to rest, with all that it wrote on the host.
func (d *detachment) settle(ctx context.Context) (err error) {
	c := d.container
	d.wasPaused = c.oci.Cgroup().IsFrozen()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	if len(c.mounts.Disks) > 0 {
		return fmt.Errorf("%s is a file system in a volume, which it keeps locked on the host", c.mounts.Disks[0].Destination)
	}
	if err := c.pause(ctx); err != nil {
		return err
	}
	if c.isEnding() {
		return protocol.ErrNotRunning
	}
	d.releaseFiles, err = c.sandbox.Files.Hold(ctx)
	return err
}

// release lets the container go on, unless it was paused or is to wait for Start.
func (d *detachment) release(frozen bool) error {
	c := d.container
	defer c.mu.Unlock()
	if d.releaseFiles != nil {
		d.releaseFiles()
	}
	switch {
	case frozen:
		return nil
	case d.wasPaused:
		return c.oci.Pause()
	}
	return c.oci.Resume()
}

// Attach joins the guest to a host again, as itself or as a clone. attachFiles joins the relay.
func (s *Supervisor) Attach(ctx context.Context, clone *protocol.Clone, attachFiles func() error) (err error) {
	d := s.detached.Load()
	if d == nil {
		return errors.New("the guest is not detached")
	}
	streams := map[protocol.StreamKind]net.Conn{}
	for kind, arriving := range d.streams {
		select {
		case streams[kind] = <-arriving:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	s.detached.Store(nil)
	d.resumeStandIn(streams, clone != nil)
	defer func() { err = errors.Join(err, d.release(clone != nil)) }()
	if err := attachFiles(); err != nil {
		return err
	}
	if clone != nil {
		if err := d.container.become(clone); err != nil {
			return err
		}
	}
	return s.Files.CatchUp(ctx)
}

// become gives the container a clone's names and limits. Its cgroup and its
// folders keep the names that they have.
func (c *container) become(clone *protocol.Clone) error {
	s := c.sandbox
	s.mu.Lock()
	delete(s.containers, c.id)
	c.id, s.containers[clone.Container] = clone.Container, c
	s.mu.Unlock()
	if clone.Hostname != "" {
		if err := setHostname(c.init.PID, clone.Hostname); err != nil {
			return fmt.Errorf("set the host name: %w", err)
		}
	}
	if clone.Resources == nil {
		return nil
	}
	return c.oci.Update(clone.Resources)
}

// setHostname sets that of a process's namespace.
func setHostname(pid int, name string) error {
	namespace, err := os.Open(proc.Path(pid, "ns/uts"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	return proc.InNamespace("uts", namespace, func() error { return unix.Sethostname([]byte(name)) })
}
