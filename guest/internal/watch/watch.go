// Package watch learns from the guest's kernel which guards a container has
// met, in any of its processes.
//
// Denied calls come from the audit log, OOM victims, the CPU-time limit and
// disk errors from the kernel's own log, the pids limit from the cgroup, and a
// full overlay from fanotify. Each source sleeps until the kernel has something
// to say.
package watch

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/confine/policy"
	"github.com/csbx/csbx/pkg/protocol"
)

const cgroupRoot = "/sys/fs/cgroup"

// maxEventsPerKind bounds what a container can make the agent send. It is one
// more than a report holds, so that the report knows of the rest.
const maxEventsPerKind = 65

// Target is a container to watch.
type Target struct {
	// Cgroup is the container's cgroup, under /sys/fs/cgroup.
	Cgroup string
	// InitPID is its first process.
	InitPID int
	// Overlay is where the file system that takes its writes is mounted, if any.
	Overlay string
	// Emit is called for each event, one at a time. It must not call the watcher.
	Emit func(protocol.Event)
}

// Watcher watches the containers of a guest.
type Watcher struct {
	audit   *auditLog
	kernel  *source
	cgroups *source

	// mu guards what follows and every [Watch]. Sources are read under it, so
	// that a record which has been read has also been emitted.
	mu      sync.Mutex
	watches map[*Watch]bool
	lineage lineage
}

// Watch is the watch on one container.
type Watch struct {
	watcher *Watcher
	target  Target
	seen    map[protocol.Event]bool
	counts  map[protocol.EventKind]int
	disk    *disk
	// pidsWatch is the inotify watch on pids.events, or zero.
	pidsWatch int
}

// Start opens the kernel's logs. It keeps no state of any container, so a
// guest can be snapshotted afterwards.
func Start() (*Watcher, error) {
	w := &Watcher{watches: map[*Watch]bool{}, lineage: lineage{cgroups: map[int]string{}}}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := errors.Join(w.openAudit(), w.openKernelLog(), w.openCgroups()); err != nil {
		return nil, fmt.Errorf("watch the guest's kernel: %w", err)
	}
	return w, nil
}

// Add starts to watch a container. Call it before the command runs.
func (w *Watcher) Add(target Target) (*Watch, error) {
	target.Cgroup = path.Join("/", strings.TrimPrefix(target.Cgroup, cgroupRoot+"/"))
	watch := &Watch{watcher: w, target: target, seen: map[protocol.Event]bool{}, counts: map[protocol.EventKind]int{}}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := errors.Join(watch.watchPids(), watch.watchDisk()); err != nil {
		watch.release()
		return nil, fmt.Errorf("watch the cgroup %s: %w", target.Cgroup, err)
	}
	w.watches[watch] = true
	if len(w.watches) > 1 {
		if err := w.followLineage(); err != nil {
			logrus.WithError(err).Warn("events of short-lived processes may go unreported")
		}
	}
	return watch, nil
}

// Describe returns an event with the process filled in, as far as it is known.
// For a profile's init it describes the command, which is init's first child.
func (w *Watcher) Describe(pid int) protocol.Event {
	if strings.HasPrefix(procFile(pid, "cmdline"), policy.Init+"\x00") {
		for _, other := range processesOf(liveCgroup(pid)) {
			if parent, _ := parentAndThreads(other); parent == pid {
				pid = other
				break
			}
		}
	}
	return protocol.Event{PID: pid, Command: commandOf(pid)}
}

// Close ends the watch, once all that has happened so far has been emitted.
// The cgroup must still exist.
func (c *Watch) Close() {
	w := c.watcher
	w.flushAudit()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.watches[c] {
		return
	}
	w.kernel.drain()
	c.checkPids()
	// The kernel's log can overflow, but the count cannot.
	if c.counts[protocol.EventOOM] == 0 && c.counter("memory.events", "oom_kill") > 0 {
		c.emit(protocol.Event{Kind: protocol.EventOOM})
	}
	if c.disk != nil {
		c.disk.finish()
	}
	c.release()
	delete(w.watches, c)
}

func (c *Watch) release() {
	c.unwatchPids()
	if c.disk != nil {
		c.disk.close()
	}
}

// emit passes an event on, unless the same command has met the same guard
// before. Every OOM victim counts, as it does for an engine.
func (c *Watch) emit(event protocol.Event) {
	key := event
	if event.Kind != protocol.EventOOM {
		key.PID = 0
	}
	if c.seen[key] || c.counts[event.Kind] >= maxEventsPerKind {
		return
	}
	c.seen[key] = true
	c.counts[event.Kind]++
	c.target.Emit(event)
}

// route emits an event for the container of its process, which may be gone.
func (w *Watcher) route(event protocol.Event) {
	cgroup := w.lineage.cgroupOf(event.PID)
	for c := range w.watches {
		if c.contains(cgroup) || cgroup == "" && len(w.watches) == 1 {
			c.emit(event)
			return
		}
	}
	logrus.Debugf("no container is known for %+v", event)
}

func (c *Watch) contains(cgroup string) bool {
	return strings.HasPrefix(cgroup+"/", c.target.Cgroup+"/")
}
