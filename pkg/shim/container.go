package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/mount"
	"github.com/containerd/containerd/namespaces"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/csbx/csbx/pkg/internal/failure"
)

// stragglerGrace bounds how long a container's exit event waits for the events
// that belong before it. They normally follow at once, but an exec's stand-in
// stays for as long as its client leaves output unread.
const stragglerGrace = 10 * time.Second

// container is one task: its first process, its execs, and the order of their events.
type container struct {
	id      string
	init    *process.Init
	first   *tracked // Of init.
	runtime runtime
	events  *eventQueue

	oomKills atomic.Uint64
	// stragglers counts what must report before the container's exit does: the
	// running execs and the OOM stream.
	stragglers sync.WaitGroup
	// ending is closed, under mu, when the first process has exited, and exited
	// once TaskExit has been sent.
	ending, exited chan struct{}

	// transition is held from a change of the first process's state until its
	// event has been sent, so that TaskExit cannot overtake TaskStart.
	transition sync.Mutex

	// mu guards execs. It is never held across a call of the runtime.
	mu    sync.Mutex
	execs map[string]*tracked
}

// createContainer mounts the root, creates the container and sends TaskCreate.
func (s *service) createContainer(ctx context.Context, r *taskapi.CreateTaskRequest) (*container, error) {
	if r.ParentCheckpoint != "" {
		return nil, fmt.Errorf("a parent checkpoint needs CRIU: %w", errdefs.ErrNotImplemented)
	}
	namespace, err := namespaces.NamespaceRequired(ctx)
	if err != nil {
		return nil, err
	}
	spec, err := readSpec(r.Bundle)
	if err != nil {
		return nil, err
	}
	opts, err := chooseOptions(r.Options, func() (*anypb.Any, error) { return s.daemon.runtimeOptions(ctx, namespace, r.ID) })
	if err != nil {
		return nil, err
	}
	opts.systemdCgroup = opts.systemdCgroup || spec.usesSystemd()
	runtime, err := saveRuntime(r.Bundle, s.name, namespace, opts)
	if err != nil {
		return nil, err
	}

	requested := stdio.Stdio{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}
	streams, logger, err := adaptStreams(ctx, requested)
	if err != nil {
		return nil, err
	}
	defer logger.close()
	init := process.New(r.ID, runtime.client(), streams)
	init.Bundle = r.Bundle
	init.Rootfs = filepath.Join(r.Bundle, "rootfs")
	init.Platform = s.consoles
	init.IoUID, init.IoGID = opts.ioUID, opts.ioGID
	init.NoPivotRoot, init.NoNewKeyring = opts.noPivotRoot, opts.noNewKeyring

	exit := watchExit()
	err = mountRoot(r.Rootfs, init.Rootfs)
	if err == nil {
		err = createFrom(ctx, init, r)
	}
	if err == nil {
		if err = logger.await(ctx); err != nil {
			err = errors.Join(err, init.Delete(context.WithoutCancel(ctx)))
		}
	}
	if err != nil {
		exit.cancel()
		return nil, errors.Join(err, mount.UnmountRecursive(init.Rootfs, 0))
	}

	c := &container{
		id: r.ID, init: init, first: track(init, requested), runtime: runtime, events: s.events,
		ending: make(chan struct{}), exited: make(chan struct{}), execs: map[string]*tracked{},
	}
	c.events.send(&events.TaskCreate{
		ContainerID: r.ID,
		Bundle:      r.Bundle,
		Rootfs:      r.Rootfs,
		IO:          &events.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal},
		Checkpoint:  r.Checkpoint,
		Pid:         uint32(init.Pid()),
	})
	background, cancel := context.WithCancel(context.WithoutCancel(ctx))
	c.stragglers.Go(func() { c.forwardOOMs(background) })
	go func() {
		defer cancel()
		c.finish(background, exit.wait(init.Pid()), !spec.ownsPidNamespace())
	}()
	return c, nil
}

func (c *container) isEnding() bool {
	select {
	case <-c.ending:
		return true
	default:
		return false
	}
}

// finish publishes the exit of the first process, as the last word on the
// container: engines forget its execs, and settle whether it ran out of memory,
// when they see that event.
func (c *container) finish(ctx context.Context, status int, killRest bool) {
	c.mu.Lock()
	close(c.ending)
	c.mu.Unlock()

	if killRest {
		if err := c.kill(ctx, uint32(syscall.SIGKILL), true); err != nil && !errdefs.IsNotFound(err) {
			logrus.WithError(err).Warnf("kill the remaining processes of container %s", c.id)
		}
	}
	reported := make(chan struct{})
	go func() {
		c.stragglers.Wait()
		// CRI learns of the exit from Wait, and not from the queue that has the OOM event.
		if c.oomKills.Load() > 0 {
			_ = c.events.flush(ctx) // It fails only once nobody waits for it.
		}
		close(reported)
	}()
	select {
	case <-reported:
	case <-time.After(stragglerGrace):
		logrus.Warnf("container %s has exited, but an exec or its event stream has not", c.id)
	}

	c.transition.Lock()
	defer c.transition.Unlock()
	c.setExited(c.first, status)
	close(c.exited)
}

func (c *container) setExited(p *tracked, status int) {
	p.SetExited(status)
	state := p.note(task.Status_STOPPED)
	c.events.send(&events.TaskExit{
		ContainerID: c.id, ID: p.ID(), Pid: state.pid, ExitStatus: state.exitStatus, ExitedAt: state.exitedAt,
	})
}

// change takes the first process to a new status, and sends the event for that.
func (c *container) change(ctx context.Context, apply func(context.Context) error, status task.Status, event any) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	before := c.first.state().status
	if status == task.Status_PAUSED {
		c.first.note(task.Status_PAUSING)
	}
	if err := apply(ctx); err != nil {
		c.first.note(before)
		return err
	}
	c.first.note(status)
	c.events.send(event)
	return nil
}

func (c *container) start(ctx context.Context) error {
	return c.change(ctx, c.init.Start, task.Status_RUNNING, &events.TaskStart{ContainerID: c.id, Pid: uint32(c.init.Pid())})
}

func (c *container) pause(ctx context.Context) error {
	return c.change(ctx, c.init.Pause, task.Status_PAUSED, &events.TaskPaused{ContainerID: c.id})
}

func (c *container) resume(ctx context.Context) error {
	return c.change(ctx, c.init.Resume, task.Status_RUNNING, &events.TaskResumed{ContainerID: c.id})
}

// kill signals the first process, or all. It takes no lock, whose holder may be
// waiting for the very guest that is to be killed. It also outlasts a client's
// deadline, such as CRI's 10 s: only at its end does SIGKILL give up on a guest.
func (c *container) kill(ctx context.Context, signal uint32, all bool) error {
	err := c.runtime.run(context.WithoutCancel(ctx), io.Discard,
		"kill", "--all="+strconv.FormatBool(all), c.id, strconv.FormatUint(uint64(signal), 10))
	if errors.Is(err, failure.NotRunning) || errors.Is(err, failure.NotExist) {
		return fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)
	}
	return err
}

// delete removes a container that has stopped or was never started.
func (c *container) delete(ctx context.Context) error {
	switch status := c.first.state().status; status {
	case task.Status_CREATED:
		// Deleting would kill it too, but its waiters would never hear of that.
		if err := c.kill(ctx, uint32(syscall.SIGKILL), false); err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	case task.Status_STOPPED:
	default:
		return fmt.Errorf("container %s is %s; stop it first: %w", c.id, strings.ToLower(status.String()), errdefs.ErrFailedPrecondition)
	}
	select {
	case <-c.exited:
	case <-ctx.Done():
		return ctx.Err()
	}
	// A removal that each of CRI's tries cut short after 10 s would never end.
	state := c.first.state()
	return c.change(context.WithoutCancel(ctx), c.init.Delete, task.Status_STOPPED, &events.TaskDelete{
		ContainerID: c.id, Pid: state.pid, ExitStatus: state.exitStatus, ExitedAt: state.exitedAt,
	})
}
