package supervisor

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/inspect"
	"github.com/csbx/csbx/guest/internal/mounts"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/process"
	"github.com/csbx/csbx/guest/internal/run"
	"github.com/csbx/csbx/pkg/protocol"
)

// handOverPatience is how long an ending container waits for the stand-ins of
// its other processes to take their statuses. One whose output nobody reads
// never does.
const handOverPatience = 10 * time.Second

// container is a container from its creation until its first process ends.
type container struct {
	sandbox     *Supervisor
	id          protocol.ContainerID
	dir         string
	confinement *protocol.Confinement
	mounts      *mounts.Set
	oci         *oci.Container
	init        *task
	runs        *run.Group
	// network is its network namespace. For as long as that is open, the kernel
	// does not dismantle it, which would compete with sending the exit.
	network *os.File
	undo    []func() error
	ended   chan struct{}
	// execStandIns has that of each exec that has not been concluded.
	execStandIns sync.Map

	// changing is held for the host's start, pause and resume. One whose caller was
	// killed may still be under way when the next comes to settle it.
	changing sync.Mutex
	started  bool // Guarded by changing.

	// mu guards the fields below. It is held for reading while an exec is
	// launched, so that none starts after stopping is set, or is frozen halfway.
	mu       sync.RWMutex
	stopping bool
	keeper   *inspect.Keeper
	execs    sync.WaitGroup
}

func (c *container) start(ctx context.Context) error {
	if err := c.sandbox.Files.Sync(ctx); err != nil {
		return err
	}
	if c.started {
		// It is a clone, or the caller of an earlier start never saw the answer.
		return c.oci.Resume()
	}
	c.started = true
	c.runs.Start()
	if c.init.run != nil {
		c.init.run.Start(c.init.PID)
	}
	return c.oci.Start()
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
	if err := errors.Join(c.sandbox.mounts.Disks.Sync(), c.sandbox.flush(ctx)); err != nil {
		// The host takes the container for running.
		return errors.Join(err, c.oci.Resume())
	}
	return nil
}

func (c *container) resume(ctx context.Context) error {
	if err := c.sandbox.Files.Sync(ctx); err != nil {
		return err
	}
	return c.oci.Resume()
}

// emit sends an event to the container's report.
func (c *container) emit(event protocol.Event) {
	c.init.StandIn.Emit(event)
	// A CI job's steps are execs, and nothing says which of them has suffered.
	if event.Ceiling > 0 || event.Kind == protocol.EventDiskFull && c.confinement == nil {
		for found := range c.execStandIns.Range {
			if s, ok := found.(*process.StandIn); ok {
				s.Emit(event)
			}
		}
	}
}

// supervise waits for the first process and winds the container up. The exit
// goes out last: the host may end the VM as soon as it has that.
func (c *container) supervise() {
	defer close(c.ended)
	ending := c.init.Wait()
	// Without a pid namespace of its own, a container can outlive its init.
	c.killAll()

	c.mu.Lock()
	c.stopping = true
	c.mu.Unlock()

	exit := c.runs.End(ending)
	var result *protocol.RunResult
	if c.init.run != nil {
		_, result = c.conclude(c.init, ending)
		exit.Status, exit.Signal, exit.EndedBy = result.Exit.Status, result.Exit.Signal, result.Culprit()
	}
	s := c.sandbox
	owner := s.owner()
	if owner != c && ending.Signal == int(unix.SIGKILL) && owner.isEnding() {
		c.init.StandIn.Emit(protocol.Event{Kind: protocol.EventOwnerStopped, Detail: string(owner.id)})
	}
	c.runs.Watch().Close()

	others := s.withdraw(c)
	defer s.forget(c)
	if owner == c {
		for _, other := range s.all() {
			other.killAll()
		}
		for _, other := range others {
			c.execs.Go(func() { <-other.ended })
		}
	}
	waitAtMost(handOverPatience, func() { c.execs.Wait(); c.runs.Wait() })
	exit.Status = c.flushedStatus(c.init, c.releaseDisks(exit.Status))
	if c.keeper != nil {
		c.keeper.Send()
	}
	if owner == c {
		s.BeforeEnd()
	} else {
		c.release()
	}
	c.init.Finish(exit, result)
}

// withdraw makes a container one that is leaving, and returns all others that have
// yet to hand their exits over.
func (s *Supervisor) withdraw(c *container) []*container {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.containers, c.id)
	others := slices.AppendSeq(slices.Collect(maps.Values(s.containers)), maps.Keys(s.leaving))
	s.leaving[c] = true
	return others
}

func (s *Supervisor) forget(c *container) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.leaving, c)
}

// isEnding tells whether the first process has begun to exit. That kills whoever
// shares its pid namespace, and is not over until they have been waited for.
func (c *container) isEnding() bool {
	stat := proc.StatOf(c.init.PID)
	return stat.Exiting || stat.State == ""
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
