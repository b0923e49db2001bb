package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/mount"
	"github.com/containerd/containerd/namespaces"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// stragglerGrace bounds how long a container's exit event waits for the events
// that belong before it. They normally follow at once, but an exec's stand-in
// stays for as long as its client leaves output unread.
const stragglerGrace = 10 * time.Second

// container is one task: its first process, its execs, and the order of their events.
type container struct {
	id      string
	init    *process.Init
	runtime runtime
	events  *eventQueue

	oomKills atomic.Uint64
	// stragglers counts what must report before the container's exit does: the
	// running execs and the OOM stream.
	stragglers sync.WaitGroup
	// exited is closed once TaskExit has been sent.
	exited chan struct{}

	// transition is held from a change of the first process's state until its
	// event has been sent, so that TaskExit cannot overtake TaskStart.
	transition sync.Mutex

	// mu guards the fields below. It is never held across a call of the runtime.
	mu      sync.Mutex
	execs   map[string]process.Process
	streams map[string]stdio.Stdio // As the client named them, by exec ID.
	exiting bool
}

// createContainer mounts the root, creates the container and sends TaskCreate.
func createContainer(ctx context.Context, name name, consoles consoles, queue *eventQueue, r *taskapi.CreateTaskRequest) (*container, error) {
	if r.Checkpoint != "" {
		return nil, errCheckpoint
	}
	namespace, err := namespaces.NamespaceRequired(ctx)
	if err != nil {
		return nil, err
	}
	spec, err := readSpec(r.Bundle)
	if err != nil {
		return nil, err
	}
	opts, err := parseOptions(r.Options)
	if err != nil {
		return nil, err
	}
	opts.systemdCgroup = opts.systemdCgroup || spec.usesSystemd()
	runtime, err := saveRuntime(r.Bundle, name, namespace, opts)
	if err != nil {
		return nil, err
	}

	requested := stdio.Stdio{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}
	streams, err := separateFiles(ctx, requested)
	if err != nil {
		return nil, err
	}
	init := process.New(r.ID, runtime.client(), streams)
	init.Bundle = r.Bundle
	init.Rootfs = filepath.Join(r.Bundle, "rootfs")
	init.Platform = consoles
	init.IoUID, init.IoGID = opts.ioUID, opts.ioGID
	init.NoPivotRoot, init.NoNewKeyring = opts.noPivotRoot, opts.noNewKeyring

	exit := watchExit()
	err = mountRoot(r.Rootfs, init.Rootfs)
	if err == nil {
		err = init.Create(ctx, &process.CreateConfig{
			ID: r.ID, Bundle: r.Bundle, Terminal: r.Terminal, Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr,
		})
	}
	if err != nil {
		exit.cancel()
		return nil, errors.Join(err, mount.UnmountRecursive(init.Rootfs, 0))
	}

	c := &container{
		id: r.ID, init: init, runtime: runtime, events: queue,
		exited: make(chan struct{}), execs: map[string]process.Process{},
		streams: map[string]stdio.Stdio{"": requested},
	}
	queue.send(&events.TaskCreate{
		ContainerID: r.ID,
		Bundle:      r.Bundle,
		Rootfs:      r.Rootfs,
		IO:          &events.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal},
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

func mountRoot(layers []*types.Mount, target string) error {
	if len(layers) == 0 {
		return nil
	}
	if err := os.MkdirAll(target, 0o711); err != nil {
		return err
	}
	var mounts []mount.Mount
	for _, m := range layers {
		mounts = append(mounts, mount.Mount{Type: m.Type, Source: m.Source, Target: m.Target, Options: m.Options})
	}
	if err := mount.All(mounts, target); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	}
	return nil
}

// forwardOOMs sends TaskOOM for each OOM kill in the guest, until the container stops.
func (c *container) forwardOOMs(ctx context.Context) {
	stream, output := io.Pipe()
	defer stream.Close()
	go func() {
		output.CloseWithError(c.runtime.run(ctx, output, "events", "--interval", "0s", c.id))
	}()
	for decoder := json.NewDecoder(stream); ; {
		var event struct {
			Type string `json:"type"`
		}
		if err := decoder.Decode(&event); err != nil {
			if !errors.Is(err, io.EOF) {
				logrus.WithError(err).Warnf("follow the OOM events of container %s", c.id)
			}
			return
		}
		if event.Type == "oom" {
			c.oomKills.Add(1)
			c.events.send(&events.TaskOOM{ContainerID: c.id})
		}
	}
}

// finish publishes the exit of the first process, as the last word on the
// container: engines forget its execs, and settle whether it ran out of memory,
// when they see that event.
func (c *container) finish(ctx context.Context, status int, killRest bool) {
	c.mu.Lock()
	c.exiting = true
	c.mu.Unlock()

	if killRest {
		if err := c.init.KillAll(ctx); err != nil {
			logrus.WithError(err).Warnf("kill the remaining processes of container %s", c.id)
		}
	}
	reported := make(chan struct{})
	go func() {
		c.stragglers.Wait()
		close(reported)
	}()
	select {
	case <-reported:
	case <-time.After(stragglerGrace):
		logrus.Warnf("container %s has exited, but an exec or its event stream has not", c.id)
	}

	c.transition.Lock()
	defer c.transition.Unlock()
	c.setExited(c.init, status)
	close(c.exited)
}

func (c *container) setExited(p process.Process, status int) {
	p.SetExited(status)
	c.events.send(&events.TaskExit{
		ContainerID: c.id,
		ID:          p.ID(),
		Pid:         uint32(p.Pid()),
		ExitStatus:  uint32(status),
		ExitedAt:    timestamppb.New(p.ExitedAt()),
	})
}

// change applies a change of state to the first process and sends its event.
func (c *container) change(ctx context.Context, apply func(context.Context) error, event any) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := apply(ctx); err != nil {
		return err
	}
	c.events.send(event)
	return nil
}

func (c *container) start(ctx context.Context) error {
	return c.change(ctx, c.init.Start, &events.TaskStart{ContainerID: c.id, Pid: uint32(c.init.Pid())})
}

func (c *container) pause(ctx context.Context) error {
	return c.change(ctx, c.init.Pause, &events.TaskPaused{ContainerID: c.id})
}

func (c *container) resume(ctx context.Context) error {
	return c.change(ctx, c.init.Resume, &events.TaskResumed{ContainerID: c.id})
}

// delete removes a container that has stopped or was never started.
func (c *container) delete(ctx context.Context) error {
	status, err := c.init.Status(ctx)
	if err != nil {
		return err
	}
	switch status {
	case "created":
		// Deleting would kill it too, but its waiters would never hear of that.
		if err := c.init.Kill(ctx, uint32(syscall.SIGKILL), false); err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	case "stopped":
	default:
		return fmt.Errorf("container %s is %s; stop it first: %w", c.id, status, errdefs.ErrFailedPrecondition)
	}
	select {
	case <-c.exited:
	case <-ctx.Done():
		return ctx.Err()
	}
	return c.change(ctx, c.init.Delete, &events.TaskDelete{
		ContainerID: c.id,
		Pid:         uint32(c.init.Pid()),
		ExitStatus:  uint32(c.init.ExitStatus()),
		ExitedAt:    timestamppb.New(c.init.ExitedAt()),
	})
}
