package run

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// setUpMemory is what an exec's cgroup allows until libcontainer has left it.
const setUpMemory = 16 << 20

// killed is how a run ends at one of its limits.
var killed = protocol.Exit{Status: 128 + int(unix.SIGKILL), Signal: int(unix.SIGKILL)}

// Run is a tree of processes with limits and a result of its own.
type Run struct {
	Request
	cgroup branch
	group  *Group
	number int
	outer  *Run
	watch  *events.Watch
	// processCPUTime is each process's limit, for a profile whose CPU time has a
	// fraction of a second. RLIMIT_CPU has none, and so only backs this up.
	processCPUTime time.Duration
	outputLeft     atomic.Int64
	// lastInner is guarded by the group's lock.
	lastInner ending

	// control is held while the run is started, stopped or ended, and guards the
	// fields below.
	control        sync.Mutex
	pid            int
	started        time.Time
	setUpCPU       time.Duration
	clock          *time.Timer
	ended, stopped bool
	exit           protocol.Exit
	// signalled has the processes that are beyond processCPUTime.
	signalled map[int]bool
	// subject names the first process, for the event of a limit.
	subject protocol.Event

	noting    sync.Mutex // Guards the fields below. The watcher's lock comes first.
	events    []protocol.Event
	truncated bool
}

// Cgroup returns the run's cgroup, relative to the container's.
func (r *Run) Cgroup() string {
	if r.Bare {
		return r.group.Home()
	}
	return strings.TrimPrefix(string(r.cgroup.Dir), string(r.group.container.Cgroup)+"/")
}

func (r *Run) releaseTracing() {
	if r.Contained {
		tracing.release()
	}
}

func (r *Run) limitMemory() error {
	limit := r.Limits.Memory
	if limit == 0 {
		return nil
	}
	if r.Caller == 0 {
		limit = max(limit, setUpMemory)
	}
	return errors.Join(r.cgroup.Write("memory.oom.group", "1"), r.cgroup.Write("memory.max", strconv.FormatInt(limit, 10)))
}

// Start starts the clock, for a process that is in the run's cgroup.
func (r *Run) Start(pid int) { r.start(pid, func() {}) }

// start calls announce, which must not block, before any limit on time can stop the run.
func (r *Run) start(pid int, announce func()) {
	r.unlessEnded(func() {
		r.pid, r.started = pid, time.Now()
		if r.Caller == 0 {
			r.setUpCPU = proc.CPUTime(pid)
			r.group.setUpCPU.Store(pid, r.setUpCPU)
		}
		if r.Bare {
			r.group.bare.Store(pid, r)
			return
		}
		r.setUpCPU = r.cgroup.CPUTime()
		if limit := r.Limits.Memory; r.Caller == 0 && limit > 0 && limit < setUpMemory {
			if err := r.cgroup.Write("memory.max", strconv.FormatInt(limit, 10)); err != nil {
				logrus.Warnf("ending run %d, whose memory cannot be limited: %v", r.number, err)
				r.kill()
			}
		}
		r.watch.Adopt(pid)
		announce()
		r.checkTime()
	})
}

// unlessEnded calls action with control held.
func (r *Run) unlessEnded(action func()) {
	r.control.Lock()
	defer r.control.Unlock()
	if !r.ended {
		action()
	}
}

// stop kills the run for the first limit that it meets. The caller holds control.
func (r *Run) stop(kind protocol.EventKind, limit protocol.Limit) {
	if r.stopped {
		return
	}
	r.stopped = true
	if !r.ended {
		r.subject = events.Describe(r.pid)
		r.kill()
	}
	event := r.subject
	if event.Command == "" {
		event.Command = r.Command[strings.LastIndexByte(r.Command, '/')+1:]
	}
	event.Kind, event.Detail = kind, r.Limits.Flag(limit)
	if r == r.group.whole {
		event.Detail = r.Limits.WallClock.String() // It is the profile's, and has no flag.
	}
	r.watch.EmitOwn(event)
}

// kill ends every process of the run.
func (r *Run) kill() {
	if err := r.cgroup.Kill(); err != nil {
		logrus.Warnf("kill run %d: %v", r.number, err)
	}
	// Output can come before the start, and the pid 0 would be the agent's own group.
	if !r.ended && r.pid != 0 {
		// In a privileged container it may have left. Or it has just ended.
		_ = unix.Kill(r.pid, unix.SIGKILL)
	}
}

// End stops the clock when the first process has ended, and leaves no process
// of a contained run. The figures in exit count only for a bare one.
func (r *Run) End(exit protocol.Exit) {
	r.control.Lock()
	defer r.control.Unlock()
	r.ended, r.subject = true, protocol.Event{PID: r.pid}
	if r.clock != nil {
		r.clock.Stop()
	}
	r.group.setUpCPU.Delete(r.pid)
	r.exit = r.measure(exit)
	if wallTime := r.exit.WallTime; r.Contained && r.cgroup.IsPopulated() {
		r.kill()
		r.cgroup.AwaitEmpty()
		r.exit = r.measure(exit)
		r.exit.WallTime = wallTime
	}
	// It may have passed the limit since the last look.
	if limit := r.Limits.CPUTime; limit > 0 && r.exit.CPUTime > limit {
		r.stop(protocol.EventCPUTime, protocol.LimitCPUTime)
	}
}

// measure fills in the run's figures so far. The caller holds control.
func (r *Run) measure(exit protocol.Exit) protocol.Exit {
	if !r.Bare {
		exit.CPUTime, exit.PeakMemory = r.cgroup.CPUTime(), uint64(r.cgroup.Amount("memory.peak"))
	}
	if r.started.IsZero() {
		exit.CPUTime = 0
	} else {
		exit.CPUTime, exit.WallTime = max(0, exit.CPUTime-r.setUpCPU), time.Since(r.started)
	}
	return exit
}

// finalExit takes the status of the first process, which a limit overrides. The
// caller holds control.
func (r *Run) finalExit(status int) protocol.Exit {
	exit := r.exit
	if exit.Status = status; r.stopped {
		exit.Status, exit.Signal = killed.Status, killed.Signal
	}
	r.group.mu.Lock()
	defer r.group.mu.Unlock()
	exit.EndedBy = r.lastInner.passedOn(exit)
	return exit
}

// Conclude makes the result final, and returns once the host has it.
func (r *Run) Conclude(status int) (protocol.RunResult, protocol.RunReceipt) {
	g := r.group
	defer g.countEnd()
	r.control.Lock()
	defer r.control.Unlock()
	switch {
	case !r.Bare:
		r.watch.Close()
		r.checkOOM()
	case r.exit.Status > 128: // A signal, or a shell that tells of one.
		g.container.Watcher.Flush()
	}
	g.retire(r)

	result := protocol.RunResult{Number: r.number, Command: r.Command, Exit: r.finalExit(status), Routine: r.Routine}
	r.noting.Lock()
	result.Events, result.Truncated = slices.Clone(r.events), r.truncated
	r.noting.Unlock()
	result.Fit()
	g.tellOuter(r, ending{result.Exit.Status, result.Culprit()})
	return result, g.container.Record(result)
}

// checkOOM stops a run that was killed as a whole for its memory. The kernel's
// events may all have gone to inner runs.
func (r *Run) checkOOM() {
	if r.Limits.Memory == 0 || r.cgroup.Value("memory.events.local", "oom_group_kill") == 0 {
		return
	}
	r.noting.Lock()
	noted := slices.ContainsFunc(r.events, func(e protocol.Event) bool { return e.Kind == protocol.EventOOM && e.Run == r.number })
	r.noting.Unlock()
	if !noted {
		r.stop(protocol.EventOOM, protocol.LimitMemory)
	}
	r.stopped = true
}

// Abandon ends a run whose process never started. It does nothing to nil.
func (r *Run) Abandon() {
	if r == nil {
		return
	}
	defer r.group.countEnd()
	if !r.Bare {
		r.watch.Close()
	}
	r.group.retire(r)
}

// note keeps the first events and the last, which is the likeliest to be fatal.
func (r *Run) note(event protocol.Event) {
	r.noting.Lock()
	defer r.noting.Unlock()
	if len(r.events) == protocol.MaxRunEvents {
		r.events, r.truncated = r.events[:len(r.events)-1], true
	}
	r.events = append(r.events, event)
}
