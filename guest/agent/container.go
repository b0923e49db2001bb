package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/opencontainers/cgroups/fscommon"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/run"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// handOverPatience is how long an ending container waits for the stand-ins of
// its other processes to take their statuses. One whose output nobody reads
// never does.
const handOverPatience = 10 * time.Second

// container is a container from its creation until its first process ends.
type container struct {
	sandbox      *sandbox
	id           protocol.ContainerID
	dir          string
	overlay      string
	confinement  *protocol.Confinement
	destinations map[fileshare.ExportID]string
	disks        []mountedDisk
	oci          *oci.Container
	init         *process
	watch        *events.Watch
	runs         *run.Group
	// door is nil without a profile.
	door *run.Door
	// network is its network namespace. For as long as that is open, the kernel
	// does not dismantle it, which would compete with sending the exit.
	network *os.File
	undo    []func() error
	ended   chan struct{}
	// execStandIns has that of each exec that has not been concluded.
	execStandIns sync.Map
	// leaving has, for the sandbox's first container, the others that can no
	// longer be found and have yet to hand their exits over.
	leaving sync.Map

	// changing is held for the host's start, pause and resume. One whose caller was
	// killed may still be under way when the next comes to settle it.
	changing sync.Mutex

	// mu guards the fields below. It is held for reading while an exec is
	// launched, so that none starts after stopping is set.
	mu       sync.RWMutex
	stopping bool
	keeper   *keeper
	started  time.Time
	// setUpCPU is what libcontainer had spent in the cgroup by then.
	setUpCPU  time.Duration
	wallClock *time.Timer
	execs     sync.WaitGroup
}

func (c *container) start(ctx context.Context) error {
	if err := c.sandbox.share.Sync(ctx); err != nil {
		return err
	}
	// An exec may hold the lock for reading until the container is thawed.
	c.mu.RLock()
	hasRun := !c.started.IsZero()
	c.mu.RUnlock()
	if hasRun {
		// It is a clone, or the caller of an earlier start never saw the answer.
		return c.oci.Resume()
	}
	c.mu.Lock()
	c.started, c.setUpCPU = time.Now(), c.cpuTime()
	if c.confinement != nil && c.confinement.WallClock > 0 {
		c.wallClock = time.AfterFunc(c.confinement.WallClock, c.outOfTime)
	}
	c.mu.Unlock()
	if c.confinement != nil && c.confinement.CPUTime > 0 {
		go c.runs.LimitProcesses(c.confinement.CPUTime, c.ended)
	}
	if c.init.run != nil {
		c.init.run.Start(c.init.PID)
	}
	return c.oci.Start()
}

// cpuTime is zero if the cgroup does not tell.
func (c *container) cpuTime() time.Duration {
	microseconds, _ := fscommon.GetValueByKey(c.oci.Cgroup(), "cpu.stat", "usage_usec")
	return time.Duration(microseconds) * time.Microsecond
}

func (c *container) outOfTime() {
	event := c.sandbox.watcher.Describe(c.init.PID)
	event.Kind, event.Detail = protocol.EventWallClock, c.confinement.WallClock.String()
	c.init.standIn.emit(event)
	c.killAll()
}

func (c *container) killAll() {
	if err := c.oci.SignalAll(unix.SIGKILL); err != nil {
		logrus.Warnf("kill the processes of %s: %v", c.id, err)
	}
}

func (c *container) pause(ctx context.Context) error {
	if err := c.oci.Pause(); err != nil {
		return err
	}
	if err := errors.Join(c.sandbox.disks.Sync(), c.sandbox.flush(ctx)); err != nil {
		// The host takes the container for running.
		return errors.Join(err, c.oci.Resume())
	}
	return nil
}

func (c *container) resume(ctx context.Context) error {
	if err := c.sandbox.share.Sync(ctx); err != nil {
		return err
	}
	return c.oci.Resume()
}

// awaitThaw keeps an exec out of a frozen cgroup. There it could not be called off,
// and would hold the container's lock for a caller that may have been killed.
func (c *container) awaitThaw(ctx context.Context) error {
	const interval = 50 * time.Millisecond
	for {
		if frozen, _ := fscommon.GetCgroupParamUint(c.oci.Cgroup(), "cgroup.freeze"); frozen == 0 { // The launch meets the same failure.
			return nil
		}
		select {
		case <-time.After(interval):
		case <-c.ended:
			return protocol.ErrNotRunning
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *container) exec(ctx context.Context, request protocol.ExecRequest) error {
	if err := c.awaitThaw(ctx); err != nil {
		return err
	}
	if err := c.sandbox.share.Sync(ctx); err != nil {
		return err
	}
	command := commandOf(request.Process)
	if c.confinement != nil {
		if err := launcher.CheckCommand(c.init.PID, request.Process); err != nil {
			return err
		}
		launcher.Wrap(request.Process, false)
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	r, err := c.beginExec(command, request)
	if err != nil {
		return err
	}
	cgroup := c.runs.Home()
	if r != nil {
		cgroup = r.Cgroup()
	}
	p, err := c.launch(ctx, request.Attachment, oci.Launch{Spec: request.Process, Cgroup: cmp.Or(request.Cgroup, cgroup)})
	if err != nil {
		r.Abandon()
		return err
	}
	if p.run = r; r != nil {
		r.Start(p.PID)
	}
	p.relay()
	c.execStandIns.Store(p.standIn, true)
	c.execs.Go(func() {
		p.wait()
		exit, result := c.conclude(p)
		c.execStandIns.Delete(p.standIn)
		p.finish(exit, result)
	})
	return nil
}

// supervise waits for the first process and winds the container up. The exit
// goes out last: the host may end the VM as soon as it has that.
func (c *container) supervise() {
	defer close(c.ended)
	c.init.wait()
	// Without a pid namespace of its own, a container can outlive its init.
	c.killAll()

	c.mu.Lock()
	c.stopping = true
	exit := c.usage()
	if c.wallClock != nil {
		c.wallClock.Stop()
	}
	c.mu.Unlock()

	ending := c.init.ending()
	exit.Status, exit.Signal = ending.Status, ending.Signal
	var result *protocol.RunResult
	if c.init.run != nil {
		_, result = c.conclude(c.init)
		exit.Status, exit.Signal, exit.EndedBy = result.Exit.Status, result.Exit.Signal, result.Culprit()
	} else {
		exit.EndedBy = c.runs.EndedBy(exit)
	}
	s := c.sandbox
	owner := s.owner()
	isFirst := owner == c
	if !isFirst {
		owner.leaving.Store(c.ended, true)
		defer owner.leaving.Delete(c.ended)
		if ending.Signal == int(unix.SIGKILL) && owner.isEnding() {
			c.init.standIn.emit(protocol.Event{Kind: protocol.EventOwnerStopped, Detail: string(owner.id)})
		}
	}
	c.watch.Close()

	s.mu.Lock()
	delete(s.containers, c.id)
	s.mu.Unlock()
	if isFirst {
		for _, other := range s.all() {
			other.killAll()
			c.execs.Go(func() { <-other.ended })
		}
		for ended := range c.leaving.Range {
			c.execs.Go(func() { <-ended.(chan struct{}) })
		}
	}
	waitAtMost(handOverPatience, func() { c.execs.Wait(); c.runs.Wait() })
	exit.Status = c.flushedStatus(c.init, c.releaseDisks(exit.Status))
	c.sendChanges()
	if !isFirst {
		c.onRelease(func() error { return s.storage.releaseSharedMemory(c.oci.MountSources()) })
		c.release()
	}
	c.init.finish(exit, result)
}

// isEnding tells whether the first process has begun to exit. That kills whoever
// shares its pid namespace, and is not over until they have been waited for.
func (c *container) isEnding() bool {
	const flagsField, exiting = 6, 0x4 // after the name; PF_EXITING
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", c.init.PID))
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if err != nil || len(fields) <= flagsField {
		return true
	}
	flags, _ := strconv.ParseUint(string(fields[flagsField]), 10, 64) // The kernel wrote it.
	return flags&exiting != 0
}

func waitAtMost(patience time.Duration, wait func()) {
	waited := make(chan struct{})
	go func() {
		wait()
		close(waited)
	}()
	select {
	case <-waited:
	case <-time.After(patience):
	}
}
