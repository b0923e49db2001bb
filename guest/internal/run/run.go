package run

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/pkg/protocol"
)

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
	// program is the process whose end is the run's: the first, or the child of a
	// launcher that stays outside. It is zero during the set-up.
	program atomic.Int64
	// finish is nil until the program has ended or begun to dump core.
	finish atomic.Pointer[finish]
	// lastInner is guarded by the group's lock.
	lastInner ending

	// control is held while the run is started, stopped or ended, and guards the
	// fields below.
	control        sync.Mutex
	pid            int
	started        time.Time
	cpu            meter
	clock          *time.Timer
	ended, stopped bool
	exit           protocol.Exit
	// spentAtStop is the CPU time for which it was stopped. A later count can be
	// lower, since stolen time is an estimate, and must not contradict the verdict.
	spentAtStop time.Duration
	// processes are those that processCPUTime was last checked for, at lastLook.
	processes map[int]*process
	lastLook  reading
	// subject names the first process, for the event of a limit.
	subject protocol.Event

	noting    sync.Mutex // Guards the fields below. The watcher's lock comes first.
	events    []protocol.Event
	truncated bool
}

// limitsTracing tells the runs that need Yama. Landlock does that job for /.csbx/run.
func (r *Run) limitsTracing() bool { return r.Contained && r.Gate != nil }

func (r *Run) releaseTracing() {
	if r.limitsTracing() {
		tracing.release()
	}
}

// Start takes the first process. The clocks start now, or as it passes its gate.
func (r *Run) Start(pid int) { r.start(pid, func() {}) }

// start calls announce, which must not block, before any limit on time can stop the run.
func (r *Run) start(pid int, announce func()) {
	r.unlessEnded(func() {
		r.pid, r.started = pid, time.Now()
		switch {
		case r.Gate != nil:
			go r.admit()
		case r.Bare:
			r.program.Store(int64(pid))
			r.cpu.last = readClocks(r.group.excuseSetUp(pid))
			r.group.bare.Store(pid, r)
		default:
			r.startClocks(pid)
		}
		announce()
		r.checkTime()
	})
}

// admit moves the process that comes to the gate into the run. What it has used so far
// stays on the container's account.
func (r *Run) admit() {
	defer r.Gate.Close()
	pid, err := r.Gate.Await()
	r.unlessEnded(func() {
		if err == nil {
			err = r.cgroup.Write("cgroup.procs", strconv.Itoa(pid))
		}
		if err != nil {
			logrus.Warnf("the program of run %d cannot enter it: %v", r.number, err)
		} else if !r.stopped {
			r.group.excuseSetUp(pid)
			r.startClocks(pid)
			r.Gate.Open()
			r.checkTime()
		}
	})
}

// startClocks takes the program, which is in the run's cgroup. The caller holds control.
func (r *Run) startClocks(program int) {
	r.watch.Adopt(program)
	r.program.Store(int64(program))
	r.cpu.last = r.readClocks()
	r.started, r.lastLook = r.cpu.last.at, r.cpu.last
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
		// A launcher may stay outside, and in a privileged container a program may have
		// left. Or it has just ended.
		_ = unix.Kill(r.pid, unix.SIGKILL)
	}
}

// End stops the clock when the first process has ended, and leaves no process and no
// scratch directory of a contained run. The figures in exit count only for a bare one.
func (r *Run) End(exit protocol.Exit) {
	r.control.Lock()
	defer r.control.Unlock()
	r.Gate.Close()
	r.ended, r.subject = true, protocol.Event{PID: r.pid}
	if r.clock != nil {
		r.clock.Stop()
	}
	r.group.setUpCPU.Delete(int(r.program.Load()))
	// Another thread's execve can call a dump off, and the program then goes on.
	if f := r.finish.Load(); f != nil && f.dumping && exit.Status <= 128 {
		r.finish.Store(nil)
		r.enforceTime()
	}
	r.exit = r.measure(exit)
	if wallTime := r.exit.WallTime; r.Contained && r.cgroup.IsPopulated() {
		r.kill()
		r.cgroup.AwaitEmpty()
		r.exit = r.measure(exit)
		r.exit.WallTime = wallTime
	}
	// It may have passed the limit since the last look. A dump may have been noticed late.
	if limit, f := r.Limits.CPUTime, r.finish.Load(); limit > 0 && r.exit.CPUTime > limit && (f == nil || !f.dumping) {
		r.stop(protocol.EventCPUTime, protocol.LimitCPUTime)
	}
	if r.Caller != 0 {
		r.outer.stopClocks(r.Caller, false)
	}
	if r.Contained {
		r.group.tidyWithin(r)
	}
}

// measure fills in the run's figures so far. The caller holds control.
func (r *Run) measure(exit protocol.Exit) protocol.Exit {
	var now reading
	switch f := r.finish.Load(); {
	case r.Bare:
		now = readClocks(exit.CPUTime)
	case f != nil:
		now = f.reading
	default:
		now = r.readClocks()
	}
	if !r.Bare {
		exit.PeakMemory = uint64(r.cgroup.Amount("memory.peak"))
	}
	if exit.CPUTime = 0; !r.started.IsZero() {
		exit.CPUTime, exit.WallTime = max(r.cpu.count(now), r.spentAtStop), now.at.Sub(r.started)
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
	exit.EndedBy = r.endedBy(exit)
	return exit
}

// endedBy returns the inner run whose status an exit passes on, or zero.
func (r *Run) endedBy(exit protocol.Exit) int {
	r.group.mu.Lock()
	defer r.group.mu.Unlock()
	return r.lastInner.passedOn(exit)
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

// Abandon ends a run whose process never started. It does nothing to nil.
func (r *Run) Abandon() {
	if r == nil {
		return
	}
	defer r.group.countEnd()
	r.Gate.Close()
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
