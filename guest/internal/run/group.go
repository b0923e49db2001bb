// Package run keeps the runs of a container: the container itself as run 0, its execs,
// and the programs that /.csbx/run starts. A run has a cgroup. Its clock, its figures
// and its result are kept here, where the program cannot reach them.
package run

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// maxDepth bounds the runs that lie inside one another.
	maxDepth = 8
	// maxCommand bounds the name of a run's program.
	maxCommand = 256
)

// Container is what a group needs of its container.
type Container struct {
	events.Target
	// Confinement is nil without a profile.
	Confinement *protocol.Confinement
	Watcher     *events.Watcher
	// Record puts a result in the container's report on the host.
	Record func(protocol.RunResult) protocol.RunReceipt
}

// Group is the runs of one container.
type Group struct {
	container Container
	// whole is run 0, which all others lie in.
	whole *Run
	// bare has the runs without a cgroup, by pid. The watcher reads it under
	// its own lock, which is taken under mu.
	bare sync.Map
	// setUpCPU has, by pid, what was spent in a run's process before its program.
	setUpCPU sync.Map

	mu      sync.Mutex // Guards the fields below, and the shape of the cgroup tree.
	idle    sync.Cond
	count   int
	unended int
	// live has the other runs that a new one may lie in.
	live []*Run
	// lingering are the cgroups of ended runs that still had processes.
	lingering []cgroup.Dir
}

// ending is a status, and the run whose events account for it.
type ending struct{ status, run int }

// passedOn returns the run of e if a process exited with its status, or zero.
func (e ending) passedOn(exit protocol.Exit) int {
	if exit.Signal != 0 || exit.Status != e.status {
		return 0
	}
	return e.run
}

// NewGroup starts to watch a container that has not been started. It ends with
// [Group.End], or else with closing its watch.
func NewGroup(container Container) (g *Group, err error) {
	g = &Group{container: container}
	g.idle.L = &g.mu
	g.whole = &Run{group: g, cgroup: branch{Dir: container.Cgroup}}
	if c := container.Confinement; c != nil {
		g.whole.Limits.WallClock, g.whole.processCPUTime = c.WallClock, c.CPUTime
	}
	target := container.Target
	target.Emit = func(event protocol.Event) { container.Emit(g.claim(event)) }
	g.whole.watch, err = container.Watcher.Add(target)
	return g, err
}

// Watch returns the watch on the container.
func (g *Group) Watch() *events.Watch { return g.whole.watch }

// Start starts the container's clock.
func (g *Group) Start() { g.whole.Start(g.container.InitPID) }

// Usage returns the container's figures so far.
func (g *Group) Usage() protocol.Exit {
	g.whole.control.Lock()
	defer g.whole.control.Unlock()
	return g.whole.measure(protocol.Exit{})
}

// End takes the end of the container's first process, and returns that of the container.
func (g *Group) End(exit protocol.Exit) protocol.Exit {
	g.whole.End(exit)
	g.whole.control.Lock()
	defer g.whole.control.Unlock()
	return g.whole.finalExit(exit.Status)
}

// Request describes a run.
type Request struct {
	Command string
	Limits  protocol.Limits
	// Contained ends all of the run's processes when its first one ends. With a
	// gate, it also keeps them out of the memory of others.
	Contained bool
	// Exec says that the run is an exec.
	Exec bool
	// Routine says that nobody asked for its result, as with a health check.
	Routine bool
	// Bare leaves an exec with no limits in its container's cgroup, as runc does.
	// Its figures are then those that wait4 gives.
	Bare bool
	// Caller is a process of the container that is to become the run's first.
	// The run then lies in the one that has this process now.
	Caller int
	// Gate is for a run that the agent starts, unless it is bare. The run closes it.
	Gate *launcher.Gate
	// tidy, if set, removes what a contained run leaves. It may be called again.
	tidy func()
}

// Begin makes a run, which has no process but its caller. It ends with [Run.Abandon], or
// with [Run.End] and [Run.Conclude].
func (g *Group) Begin(request Request) (*Run, error) {
	r, err := g.add(request)
	if err != nil {
		request.Gate.Close()
	}
	if err != nil || r.Caller == 0 {
		return r, err
	}
	if err := r.cgroup.Write("cgroup.procs", strconv.Itoa(r.Caller)); err != nil {
		r.Abandon()
		return nil, err
	}
	return r, nil
}

func (g *Group) add(request Request) (*Run, error) {
	request.Command = request.Command[:min(len(request.Command), maxCommand)]
	r := &Run{group: g, Request: request, outer: g.whole}
	r.outputLeft.Store(request.Limits.Output)
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.place(r); err != nil {
		return nil, err
	}
	r.number = g.count + 1
	if !r.Bare {
		if err := g.build(r); err != nil {
			return nil, fmt.Errorf("set the run up: %w", err)
		}
		g.live = append(g.live, r)
	}
	g.count++
	g.unended++
	return r, nil
}

// place finds the run that r lies in, and refuses limits that are too wide there.
func (g *Group) place(r *Run) error {
	if r.Caller != 0 {
		home := cgroup.Of(r.Caller)
		if !g.container.Cgroup.Contains(home) {
			return errors.New("the process is not in the container")
		}
		// An inner run is younger than those around it.
		for _, outer := range g.live {
			if outer.cgroup.Contains(home) {
				r.outer, r.Exec = outer, outer.Exec
			}
		}
	}
	depth := 1
	for outer := r.outer; outer != g.whole; outer = outer.outer {
		if depth++; depth > maxDepth {
			return fmt.Errorf("at most %d runs may be nested", maxDepth)
		}
		if err := r.Limits.Within(outer.Limits, "the enclosing run's"); err != nil {
			return err
		}
	}
	if err := r.Limits.Check(); err != nil || r.Limits == (protocol.Limits{}) {
		return err
	}
	return r.Limits.Within(g.limits(), "the container's")
}

// limits are the container's own. An update may change that on memory.
func (g *Group) limits() (limits protocol.Limits) {
	limits.Memory = g.container.Cgroup.Amount("memory.max")
	if c := g.container.Confinement; c != nil {
		limits.CPUTime, limits.WallClock = c.ProcessCPUTime(), c.WallClock
	}
	return limits
}

func (g *Group) build(r *Run) (err error) {
	if r.cgroup.Dir, err = r.outer.cgroup.grow(runPrefix + strconv.Itoa(r.number)); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			r.releaseTracing()
			r.cgroup.Remove()
		}
	}()
	if r.limitsTracing() {
		if err := tracing.restrict(); err != nil {
			return fmt.Errorf("the guest's kernel needs CONFIG_SECURITY_YAMA: %w", err)
		}
	}
	if err := r.limitMemory(); err != nil {
		return err
	}
	r.watch, err = g.container.Watcher.Add(events.Target{
		Cgroup: r.cgroup.Dir, Parent: r.outer.watch, Run: r.number, Exec: r.Exec,
		Emit: r.note, BlameOOM: r.blameOOM, Dumping: func(pid int) { r.stopClocks(pid, true) },
	})
	return err
}

// tidyWithin tidies up after a run whose processes are gone, and after those inside it.
// Their waiters may have been killed with it, and then nothing else would wait for that.
func (g *Group) tidyWithin(r *Run) {
	g.mu.Lock()
	live := slices.Clone(g.live)
	g.mu.Unlock()
	for _, inner := range live {
		if inner.tidy != nil && r.cgroup.Contains(inner.cgroup.Dir) {
			inner.tidy()
		}
	}
}

// retire removes the cgroup of a run that is over, and those that lingered.
func (g *Group) retire(r *Run) {
	if r.Bare {
		g.bare.CompareAndDelete(r.pid, r)
		return
	}
	r.releaseTracing()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.live = slices.DeleteFunc(g.live, func(other *Run) bool { return other == r })
	g.lingering = slices.DeleteFunc(append([]cgroup.Dir{r.cgroup.Dir}, g.lingering...), removeCgroup)
}

// tellOuter lets the run around r pass its status on. A container never passes on an exec's.
func (g *Group) tellOuter(r *Run, end ending) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.outer != g.whole || !r.Exec {
		r.outer.lastInner = end
	}
}

func (g *Group) countEnd() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unended--
	g.idle.Broadcast()
}

// Wait returns when every run but the container is over.
func (g *Group) Wait() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.unended > 0 {
		g.idle.Wait()
	}
}

// Home returns the cgroup for a process that is in no run, or not yet, relative to the
// container's.
func (g *Group) Home() string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.whole.cgroup.leaf
}

// Delegate lets the container's processes make cgroups with limits, by moving
// them out of the way and passing every controller on.
func (g *Group) Delegate() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.whole.cgroup.divide(delegatedLeaf, g.container.Cgroup.Controllers()); err != nil {
		return fmt.Errorf("delegate the container's cgroup: %w", err)
	}
	return nil
}

// claim gives an event of the container to the bare run that has its process.
func (g *Group) claim(event protocol.Event) protocol.Event {
	found, _ := g.bare.Load(event.PID)
	if r, ok := found.(*Run); ok && event.Run == 0 {
		event.Run, event.Exec = r.number, true
		r.note(event)
	}
	return event
}
