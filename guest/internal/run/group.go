// Package run keeps the runs of a container: its execs, and the programs that
// /.csbx/run starts. A run has a cgroup below the container's. Its clocks, its
// figures and its result are kept here, where the program cannot reach them.
package run

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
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
	// Cgroup is the folder of its cgroup.
	Cgroup  string
	InitPID int
	// Confinement is nil without a profile.
	Confinement *protocol.Confinement
	Watcher     *events.Watcher
	// Record puts a result in the container's report on the host.
	Record func(protocol.RunResult) protocol.RunReceipt
}

// Group is the runs of one container.
type Group struct {
	container Container
	// Watch is the watch on the container. It must be set before the first run.
	Watch *events.Watch
	// bare has the runs without a cgroup, by pid. The watcher reads it under
	// its own lock, which is taken under mu.
	bare sync.Map
	// setUpCPU has, by pid, what libcontainer spent in the process of an exec.
	setUpCPU sync.Map

	mu      sync.Mutex // Guards the fields below, and the shape of the cgroup tree.
	idle    sync.Cond
	count   int
	unended int
	root    branch
	// live has the runs that a new one may lie in.
	live []*Run
	// lingering are the cgroups of ended runs that still had processes.
	lingering []cgroup
	lastInner ending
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

// NewGroup returns a group with no runs. It costs nothing until it has one.
func NewGroup(container Container) *Group {
	g := &Group{container: container, root: branch{cgroup: cgroup(container.Cgroup)}}
	g.idle.L = &g.mu
	return g
}

// Request describes a run.
type Request struct {
	Command string
	Limits  protocol.Limits
	// Contained ends all of the run's processes when its first one ends, and
	// keeps them out of the memory of others.
	Contained bool
	// Exec says that the run is an exec.
	Exec bool
	// Bare leaves an exec with no limits in its container's cgroup, as runc does.
	// Its figures are then those that wait4 gives.
	Bare bool
	// Caller is a process of the container that is to become the run's first.
	// The run then lies in the one that has this process now.
	Caller int
}

// Begin makes a run, which has no process yet. It ends with [Run.Abandon], or
// with [Run.End] and [Run.Conclude].
func (g *Group) Begin(request Request) (*Run, error) {
	request.Command = request.Command[:min(len(request.Command), maxCommand)]
	r := &Run{group: g, Request: request}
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
		home := cgroupOf(r.Caller)
		if !g.root.contains(home) {
			return errors.New("the process is not in the container")
		}
		// An inner run is younger than those around it.
		for _, outer := range g.live {
			if outer.contains(home) {
				r.outer, r.Exec = outer, outer.Exec
			}
		}
	}
	depth := 1
	for outer := r.outer; outer != nil; outer = outer.outer {
		if depth++; depth > maxDepth {
			return fmt.Errorf("at most %d runs may lie inside one another", maxDepth)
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
	limits.Memory = g.root.amount("memory.max")
	if c := g.container.Confinement; c != nil {
		limits.CPUTime, limits.WallClock = c.ProcessCPUTime(), c.WallClock
	}
	return limits
}

func (g *Group) build(r *Run) (err error) {
	parent, parentWatch := &g.root, g.Watch
	if r.outer != nil {
		parent, parentWatch = &r.outer.branch, r.outer.watch
	}
	if r.cgroup, err = parent.grow(runPrefix + strconv.Itoa(r.number)); err != nil {
		return err
	}
	if r.Contained {
		if err := tracing.restrict(); err != nil && r.Limits != (protocol.Limits{}) {
			r.unfence()
			r.remove()
			return fmt.Errorf("the guest's kernel needs CONFIG_SECURITY_YAMA: %w", err)
		}
	}
	if err = r.limitMemory(); err == nil {
		r.watch, err = g.container.Watcher.Add(events.Target{
			Cgroup: string(r.cgroup), Parent: parentWatch, Run: r.number, Exec: r.Exec, Emit: r.note,
		})
	}
	if err != nil {
		r.unfence()
		r.remove()
	}
	return err
}

// retire removes the cgroup of a run that is over, and those that lingered.
func (g *Group) retire(r *Run) {
	if r.Bare {
		g.bare.CompareAndDelete(r.pid, r)
		return
	}
	r.unfence()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.live = slices.DeleteFunc(g.live, func(other *Run) bool { return other == r })
	g.lingering = slices.DeleteFunc(append([]cgroup{r.cgroup}, g.lingering...), cgroup.remove)
}

// tellOuter lets the runs around r, and the container, pass its status on.
func (g *Group) tellOuter(r *Run, end ending) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for outer := r.outer; outer != nil; outer = outer.outer {
		outer.lastInner = end
	}
	if !r.Exec {
		g.lastInner = end
	}
}

func (g *Group) countEnd() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unended--
	g.idle.Broadcast()
}

// Wait returns when every run is over.
func (g *Group) Wait() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.unended > 0 {
		g.idle.Wait()
	}
}

// EndedBy returns the run whose status the container's command passed on, or zero.
func (g *Group) EndedBy(exit protocol.Exit) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.lastInner.passedOn(exit)
}

// Home returns the cgroup for a process that is in no run, relative to the
// container's.
func (g *Group) Home() string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.root.leaf
}

// Delegate lets the container's processes make cgroups with limits, by moving
// them out of the way and passing every controller on.
func (g *Group) Delegate() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	all := "+" + strings.Join(strings.Fields(readFile(g.root.path("cgroup.controllers"))), " +")
	if err := g.root.divide(delegatedLeaf, all); err != nil {
		return fmt.Errorf("delegate the container's cgroup: %w", err)
	}
	return nil
}

// Claim gives an event of the container to the bare run that has its process.
func (g *Group) Claim(event protocol.Event) protocol.Event {
	found, _ := g.bare.Load(event.PID)
	if r, ok := found.(*Run); ok && event.Run == 0 {
		event.Run, event.Exec = r.number, true
		r.note(event)
	}
	return event
}

// statField returns a number from /proc/PID/stat by its place in proc(5).
func statField(pid, place int) (value int, zombie bool) {
	const statePlace = 3
	stat := readFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) <= place-statePlace {
		return 0, false
	}
	value, _ = strconv.Atoi(fields[place-statePlace]) // The kernel wrote it.
	return value, fields[0] == "Z"
}

// isAgentsChild tells the first process of a container or of an exec.
func isAgentsChild(pid int) bool {
	const parentPlace = 4
	parent, _ := statField(pid, parentPlace)
	return parent == unix.Getpid()
}
