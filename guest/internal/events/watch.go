// Package events learns from the guest's kernel which guards a container has
// met, in any of its processes.
//
// Denied calls come from the audit log, OOM victims, the CPU-time and pids
// limits and disk errors from the kernel's own log, a full overlay from
// fanotify, crashes from their cores, and findings from what sanitizers write. Each
// source sleeps until the kernel has something to say.
package events

import (
	"errors"
	"fmt"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/crash"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxEventsPerKind bounds what a container can make the agent send. It is one
// more than a report holds, so that the report knows of the rest.
const maxEventsPerKind = 65

// Target is a container to watch, or a run in one.
type Target struct {
	Cgroup cgroup.Dir
	// InitPID is a container's first process.
	InitPID int
	// Parent is the watch on the container or run that a run is in. It gets the
	// run's events too, marked with Run and Exec.
	Parent *Watch
	Run    int
	Exec   bool
	// Overlay is where the file system that takes its writes is mounted, if any.
	Overlay string
	// Disks has the mount point of each of its block devices but the scratch disk.
	Disks map[string]string
	// Crashes asks for a container's crashes and findings, and for the callers of its
	// denied calls. The first to ask changes core_pattern for the whole guest.
	Crashes bool
	// Emit is called for each event, one at a time. It must not call the watcher.
	Emit func(protocol.Event)
	// BlameOOM, if set, adds to the event of a kill in this very run whose limit it met.
	// Dumping, if set, is told of each process of the run that starts to dump core. They
	// must not call the watcher either.
	BlameOOM func(protocol.Event) protocol.Event
	Dumping  func(pid int)
}

// Watcher watches the containers of a guest.
type Watcher struct {
	// audit and kernel are nil until Listen.
	audit  *auditLog
	kernel *source

	// mu guards what follows and every [Watch]. Sources are read under it, so
	// that a record which has been read has also been emitted.
	mu           sync.Mutex
	watches      map[*Watch]bool
	lineage      lineage
	denials      map[int]*denial
	explanations map[*explanation]bool
	// atCeiling is the kernel's last word on why it kills. In a burst of kills it gives no more.
	atCeiling bool
}

// Watch is the watch on one container or run.
type Watch struct {
	watcher *Watcher
	target  Target
	seen    map[protocol.Event]bool
	counts  map[protocol.EventKind]int
	disk    *disk
	// tapped is the container's, if it has Crashes. findings has those that were taken up.
	tapped   *tapped
	findings map[string]bool
}

// New returns a watcher that knows only the events that it is given.
func New() *Watcher {
	return &Watcher{
		watches: map[*Watch]bool{}, lineage: lineage{cgroups: map[int]cgroup.Dir{}},
		denials: map[int]*denial{}, explanations: map[*explanation]bool{},
	}
}

// Listen opens the kernel's logs. It keeps no state of any container, so a
// guest can be snapshotted afterwards.
func (w *Watcher) Listen() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := errors.Join(w.openAudit(), w.openKernelLog(), crash.Listen(w.handleDump)); err != nil {
		return fmt.Errorf("watch the guest's kernel: %w", err)
	}
	return nil
}

// Add starts to watch a container or a run. Call it before the command runs.
func (w *Watcher) Add(target Target) (*Watch, error) {
	confined := target.Crashes
	if target.Parent != nil {
		target.Crashes = target.Parent.target.Crashes
	} else if target.Crashes {
		if err := crash.Enable(); err != nil {
			logrus.WithError(err).Warn("without CONFIG_COREDUMP, crashes go unreported")
			target.Crashes = false
		}
	}
	watch := &Watch{watcher: w, target: target, seen: map[protocol.Event]bool{}, counts: map[protocol.EventKind]int{}, findings: map[string]bool{}}
	if target.Parent != nil {
		watch.tapped = target.Parent.tapped
	} else if confined {
		if err := watch.openTap(); err != nil {
			return nil, err
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := watch.watchDisk(); err != nil {
		watch.closeTap()
		return nil, fmt.Errorf("watch the cgroup %s: %w", target.Cgroup, err)
	}
	w.watches[watch] = true
	if len(w.watches) > 1 && w.kernel != nil {
		if err := w.followLineage(watch); err != nil {
			logrus.WithError(err).Warn("events of short-lived processes may go unreported")
		}
	}
	return watch, nil
}

// Flush returns once all that has happened so far has been emitted.
func (w *Watcher) Flush() {
	if w.kernel == nil {
		return
	}
	w.flushAudit()
	w.flushTaps()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.kernel.drain()
	for c := range w.watches {
		if c.disk != nil && c.disk.writes != nil {
			c.disk.writes.drain()
		}
	}
}

// Close ends the watch, after a [Watcher.Flush]. The cgroup must still exist.
func (c *Watch) Close() {
	w := c.watcher
	w.Flush()
	c.finishCrashes()
	c.closeTap()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.watches[c] {
		return
	}
	c.checkCounters()
	if c.disk != nil {
		c.disk.finish()
	}
	delete(w.watches, c)
}

// Emit adds an event that the agent has seen itself. It goes to the innermost
// run that has the event's process, or else to this watch.
func (c *Watch) Emit(event protocol.Event) {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	c.narrowTo(event.PID).emit(event)
}

// EmitOwn is Emit for an event that is this watch's, whatever its process.
func (c *Watch) EmitOwn(event protocol.Event) {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	c.emit(event)
}

// emit passes an event on, unless the same command has met the same guard
// before. Every OOM victim counts, as it does for an engine.
func (c *Watch) emit(event protocol.Event) {
	event.Run, event.Exec = c.target.Run, c.target.Exec
	if event.Kind == protocol.EventOOM && c.target.BlameOOM != nil {
		event = c.target.BlameOOM(event)
	}
	key := event
	if event.Kind != protocol.EventOOM {
		key.PID = 0
	}
	if f := event.Fault; f != nil {
		// The address differs each time, and the place does not.
		key.Fault, key.Detail = nil, fmt.Sprint(event.Detail, f.Signal, f.ExitStatus, f.Argument, f.Call, f.Frames)
	}
	if c.seen[key] || c.counts[event.Kind] >= maxEventsPerKind {
		return
	}
	c.seen[key] = true
	for ; c != nil && c.counts[event.Kind] < maxEventsPerKind; c = c.target.Parent {
		c.counts[event.Kind]++
		c.target.Emit(event)
	}
}

// route emits an event for the innermost watch on its process, which may be gone.
func (w *Watcher) route(event protocol.Event) {
	if c := w.watchOf(event.PID); c != nil && !crash.IsHelper(event) {
		c.emit(event)
		return
	}
	logrus.Debugf("no container is known for %+v", event)
}

func (w *Watcher) watchOf(pid int) *Watch { return w.innermost(w.lineage.cgroupOf(pid)) }

// innermost returns the deepest watch on a cgroup, or nil. An unknown cgroup is
// the container's, if there is only one.
func (w *Watcher) innermost(dir cgroup.Dir) (found *Watch) {
	for c := range w.watches {
		switch {
		case dir == "" && c.target.Parent == nil:
			if found != nil {
				return nil
			}
			found = c
		case c.target.Cgroup.Contains(dir) && (found == nil || len(c.target.Cgroup) > len(found.target.Cgroup)):
			found = c
		}
	}
	return found
}

// narrowTo returns the innermost watch below c on a process, or else c.
func (c *Watch) narrowTo(pid int) *Watch {
	if inner := c.watcher.watchOf(pid); inner != nil && c.contains(inner) {
		return inner
	}
	return c
}

func (c *Watch) contains(other *Watch) bool { return c.target.Cgroup.Contains(other.target.Cgroup) }
