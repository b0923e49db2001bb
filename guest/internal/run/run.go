package run

import (
	"errors"
	"io"
	"runtime"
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

// setUpMemory is what an exec's cgroup allows until libcontainer has left it.
const setUpMemory = 16 << 20

// killed is how a run ends at one of its limits.
var killed = protocol.Exit{Status: 128 + int(unix.SIGKILL), Signal: int(unix.SIGKILL)}

// Run is a tree of processes with limits and a result of its own.
type Run struct {
	Request
	branch
	group      *Group
	number     int
	outer      *Run
	watch      *events.Watch
	outputLeft atomic.Int64
	// lastInner is guarded by the group's lock.
	lastInner ending

	// control is held while the run is started, stopped or ended, and guards the
	// fields below.
	control        sync.Mutex
	pid            int
	started        time.Time
	setUpCPU       time.Duration
	timers         []*time.Timer
	ended, stopped bool
	exit           protocol.Exit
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
	return strings.TrimPrefix(string(r.cgroup), r.group.container.Cgroup+"/")
}

func (r *Run) unfence() {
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
	return errors.Join(r.write("memory.oom.group", "1"), r.write("memory.max", strconv.FormatInt(limit, 10)))
}

// Admit moves the caller into the run.
func (r *Run) Admit() error { return r.write("cgroup.procs", strconv.Itoa(r.Caller)) }

// Start starts the clocks, for a process that is in the run's cgroup.
func (r *Run) Start(pid int) {
	r.control.Lock()
	defer r.control.Unlock()
	if r.ended {
		return
	}
	r.pid, r.started = pid, time.Now()
	if r.Caller == 0 {
		r.setUpCPU = processCPUTime(pid)
		r.group.setUpCPU.Store(pid, r.setUpCPU)
	}
	if r.Bare {
		r.group.bare.Store(pid, r)
		return
	}
	if r.Caller == 0 {
		r.setUpCPU = r.cpuTime()
		if limit := r.Limits.Memory; limit > 0 && limit < setUpMemory {
			if err := r.write("memory.max", strconv.FormatInt(limit, 10)); err != nil {
				logrus.Warnf("ending run %d, whose memory cannot be limited: %v", r.number, err)
				r.kill()
			}
		}
	}
	r.watch.Adopt(pid)
	if limit := r.Limits.WallClock; limit > 0 {
		r.timers = append(r.timers, time.AfterFunc(limit, r.outOfTime))
	}
	if limit := r.Limits.CPUTime; limit > 0 {
		r.timers = append(r.timers, time.AfterFunc(soonestUseOf(limit), r.checkCPU))
	}
}

// soonestUseOf returns how long it takes at least to spend that much CPU time.
// The kernel has no timer for a cgroup's.
func soonestUseOf(cpuTime time.Duration) time.Duration {
	return max(cpuTime/time.Duration(runtime.NumCPU()), time.Millisecond)
}

func (r *Run) outOfTime() {
	r.control.Lock()
	defer r.control.Unlock()
	if !r.ended {
		r.stop(protocol.EventWallClock, protocol.LimitWallClock)
	}
}

func (r *Run) checkCPU() {
	r.control.Lock()
	defer r.control.Unlock()
	if r.ended {
		return
	}
	if left := r.Limits.CPUTime - (r.cpuTime() - r.setUpCPU); left > 0 {
		r.timers[len(r.timers)-1].Reset(soonestUseOf(left))
	} else {
		r.stop(protocol.EventCPUTime, protocol.LimitCPUTime)
	}
}

// allowOutput counts some output, and returns how much of it is within the limit.
// The first byte beyond stops the run. That may show only after the end, when the
// last of the output is read.
func (r *Run) allowOutput(size int) int {
	left := r.outputLeft.Add(-int64(size))
	if left >= 0 || r.Limits.Output == 0 {
		return size
	}
	r.control.Lock()
	defer r.control.Unlock()
	r.stop(protocol.EventOutput, protocol.LimitOutput)
	return int(max(0, int64(size)+left))
}

// stop kills the run for the first limit that it meets. The caller holds control.
func (r *Run) stop(kind protocol.EventKind, limit protocol.Limit) {
	if r.stopped {
		return
	}
	r.stopped = true
	if !r.ended {
		r.subject = r.group.container.Watcher.Describe(r.pid)
		r.kill()
	}
	event := r.subject
	if event.Command == "" {
		event.Command = r.Command[strings.LastIndexByte(r.Command, '/')+1:]
	}
	event.Kind, event.Detail = kind, r.Limits.Flag(limit)
	r.watch.EmitOwn(event)
}

// kill ends every process of the run.
func (r *Run) kill() {
	if err := r.write("cgroup.kill", "1"); err != nil {
		logrus.Warnf("kill run %d: %v", r.number, err)
	}
	if !r.ended {
		// In a privileged container it may have left. Or it has just ended.
		_ = unix.Kill(r.pid, unix.SIGKILL)
	}
}

func (r *Run) killUnlessEnded() {
	r.control.Lock()
	defer r.control.Unlock()
	if !r.ended {
		r.kill()
	}
}

var errOutputLimit = errors.New("the output limit is reached")

// LimitOutput returns a writer that counts towards the run's limit, and stops
// the run at the first byte beyond it. A nil run has no limit.
func (r *Run) LimitOutput(w io.Writer) io.Writer {
	if r == nil || r.Limits.Output == 0 {
		return w
	}
	return limitedOutput{r, w}
}

type limitedOutput struct {
	run *Run
	to  io.Writer
}

func (o limitedOutput) Write(data []byte) (int, error) {
	n, err := o.to.Write(data[:o.run.allowOutput(len(data))])
	if err == nil && n < len(data) {
		err = errOutputLimit
	}
	return n, err
}

// End stops the clocks when the first process has ended, and leaves no process
// of a contained run. The figures in exit count only for a bare one.
func (r *Run) End(exit protocol.Exit) {
	r.control.Lock()
	defer r.control.Unlock()
	r.ended, r.exit, r.subject = true, exit, protocol.Event{PID: r.pid}
	for _, timer := range r.timers {
		timer.Stop()
	}
	r.group.setUpCPU.Delete(r.pid)
	if !r.started.IsZero() {
		r.exit.WallTime = time.Since(r.started)
	}
	if r.Contained && r.isPopulated() {
		r.kill()
		r.awaitEmpty()
	}
	if !r.Bare {
		r.exit.CPUTime, r.exit.PeakMemory = r.cpuTime(), uint64(r.amount("memory.peak"))
	}
	r.exit.CPUTime = max(0, r.exit.CPUTime-r.setUpCPU)
	// It may have passed the limit since the last look.
	if limit := r.Limits.CPUTime; limit > 0 && r.exit.CPUTime > limit {
		r.stop(protocol.EventCPUTime, protocol.LimitCPUTime)
	}
}

// Conclude makes the result final, and returns once the host has it. status is
// the first process's, which a limit overrides.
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

	exit := r.exit
	if exit.Status = status; r.stopped {
		exit.Status, exit.Signal = killed.Status, killed.Signal
	}
	g.mu.Lock()
	exit.EndedBy = r.lastInner.passedOn(exit)
	g.mu.Unlock()
	r.noting.Lock()
	result := protocol.RunResult{Number: r.number, Command: r.Command, Exit: exit, Events: slices.Clone(r.events), Truncated: r.truncated}
	r.noting.Unlock()
	result.Fit()
	g.tellOuter(r, ending{exit.Status, result.Culprit()})
	return result, g.container.Record(result)
}

// checkOOM stops a run that was killed as a whole for its memory. The kernel's
// events may all have gone to inner runs.
func (r *Run) checkOOM() {
	if r.Limits.Memory == 0 || r.value("memory.events.local", "oom_group_kill") == 0 {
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
