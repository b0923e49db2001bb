package run

import (
	"math"
	"runtime"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// schedulerTick is about how often the scheduler adds up CPU time.
	schedulerTick = 4 * time.Millisecond
	// patience is how long the limits on time wait for csbx's own work before the
	// program starts, and again after it has finished. A workload can hold that up.
	patience = 30 * time.Second
)

// finish is the moment at which a run's program was done. What follows is csbx's time:
// taking and explaining a core, removing a scratch directory, recording a result.
type finish struct {
	reading
	dumping bool
}

func (r *Run) readClocks() reading { return readClocks(r.cgroup.CPUTime()) }

// stopClocks tells this run, and those around it, that a process is done. It takes no lock.
func (r *Run) stopClocks(pid int, dumping bool) {
	for ; r != r.group.whole && r.program.Load() == int64(pid); r = r.outer {
		r.finish.CompareAndSwap(nil, &finish{r.readClocks(), dumping})
	}
}

// grace returns how much longer the limits on time do not apply.
func (r *Run) grace() time.Duration {
	if f := r.finish.Load(); f != nil {
		return patience - time.Since(f.at)
	}
	if r.program.Load() == 0 {
		return patience - time.Since(r.started)
	}
	return 0
}

// checkTime enforces all of the run's limits on time, and sets its clock for when the
// next could be met. The caller holds control.
func (r *Run) checkTime() {
	if r.clock != nil {
		r.clock.Stop()
	}
	if r.Limits.WallClock == 0 && r.Limits.CPUTime == 0 && r.processCPUTime == 0 {
		return
	}
	next := r.grace()
	if next <= 0 {
		next = r.enforceTime()
	}
	if !r.stopped {
		r.clock = time.AfterFunc(next, func() { r.unlessEnded(r.checkTime) })
	}
}

// enforceTime returns how long it can wait to be called again.
func (r *Run) enforceTime() time.Duration {
	next := time.Duration(math.MaxInt64)
	if limit := r.Limits.WallClock; limit > 0 {
		if next = limit - time.Since(r.started); next <= 0 {
			r.timeOut(protocol.EventWallClock, protocol.LimitWallClock)
			return 0
		}
	}
	if limit := r.Limits.CPUTime; limit > 0 {
		spent := r.cpu.count(r.readClocks())
		if spent >= limit {
			if r.timeOut(protocol.EventCPUTime, protocol.LimitCPUTime); r.stopped {
				r.spentAtStop = spent
			}
			return 0
		}
		next = min(next, soonestUseOf(limit-spent))
	}
	if r.processCPUTime > 0 {
		next = min(next, max(soonestUseOf(r.limitProcesses()), schedulerTick))
	}
	return next
}

// timeOut stops the run, unless its program has begun to dump core and the notice of that
// is still on its way.
func (r *Run) timeOut(kind protocol.EventKind, limit protocol.Limit) {
	if pid := int(r.program.Load()); proc.StatusOf(pid)["CoreDumping"].Number(0) == 1 {
		r.stopClocks(pid, true)
	}
	if r.grace() <= 0 {
		r.finish.Store(nil)
		r.stop(kind, limit)
	}
}

// soonestUseOf returns how long it takes at least to spend that much CPU time.
// The kernel has no timer for a cgroup's.
func soonestUseOf(cpuTime time.Duration) time.Duration {
	return max(cpuTime/time.Duration(runtime.NumCPU()), time.Millisecond)
}

// process is one that a run holds to its processCPUTime.
type process struct {
	cpu       meter
	signalled bool
}

// limitProcesses sends SIGXCPU, once, to each process that has spent its CPU time,
// and returns the least that another has left.
func (r *Run) limitProcesses() time.Duration {
	pids, err := cgroups.GetAllPids(string(r.cgroup.Dir))
	if err != nil {
		return 0 // A cgroup went away meanwhile.
	}
	left, now, seen := r.processCPUTime, readClocks(0), map[int]*process{}
	for _, pid := range pids {
		p := r.processes[pid]
		if p == nil {
			p = &process{cpu: meter{last: reading{at: r.lastLook.at, cpus: r.lastLook.cpus}}}
		}
		seen[pid], now.cpuTime = p, r.group.workloadCPUTime(pid)
		if spent := p.cpu.count(now); spent < r.processCPUTime {
			left = min(left, r.processCPUTime-spent)
		} else if !p.signalled {
			p.signalled = true
			event := events.Describe(pid)
			event.Kind = protocol.EventCPUTime
			r.watch.Emit(event)
			_ = unix.Kill(pid, unix.SIGXCPU) // It may have ended.
		}
	}
	r.processes, r.lastLook = seen, now
	return left
}

// excuseSetUp notes and returns what a process has spent before its program.
func (g *Group) excuseSetUp(pid int) time.Duration {
	spent := proc.CPUTime(pid)
	g.setUpCPU.Store(pid, spent)
	return spent
}

// workloadCPUTime leaves out what libcontainer and the launcher spent in a process.
func (g *Group) workloadCPUTime(pid int) time.Duration {
	found, _ := g.setUpCPU.Load(pid)
	setUp, known := found.(time.Duration)
	if !known && isAgentsChild(pid) {
		return 0 // This is init, a waiter, or an exec that is still being set up.
	}
	return proc.CPUTime(pid) - setUp
}

// isAgentsChild tells the first process of a container or of an exec.
func isAgentsChild(pid int) bool { return proc.StatOf(pid).Parent == unix.Getpid() }
