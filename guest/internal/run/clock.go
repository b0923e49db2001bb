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

// schedulerTick is about how often the scheduler adds up CPU time.
const schedulerTick = 4 * time.Millisecond

// checkTime enforces all of the run's limits on time, and sets its clock for when the
// next could be met. The caller holds control.
func (r *Run) checkTime() {
	const never = time.Duration(math.MaxInt64)
	next := never
	if limit := r.Limits.WallClock; limit > 0 {
		if next = limit - time.Since(r.started); next <= 0 {
			r.stop(protocol.EventWallClock, protocol.LimitWallClock)
			return
		}
	}
	if limit := r.Limits.CPUTime; limit > 0 {
		left := limit - (r.cgroup.CPUTime() - r.setUpCPU)
		if left <= 0 {
			r.stop(protocol.EventCPUTime, protocol.LimitCPUTime)
			return
		}
		next = min(next, soonestUseOf(left))
	}
	if r.processCPUTime > 0 {
		next = min(next, max(soonestUseOf(r.limitProcesses()), schedulerTick))
	}
	if next != never {
		r.clock = time.AfterFunc(next, func() { r.unlessEnded(r.checkTime) })
	}
}

// soonestUseOf returns how long it takes at least to spend that much CPU time.
// The kernel has no timer for a cgroup's.
func soonestUseOf(cpuTime time.Duration) time.Duration {
	return max(cpuTime/time.Duration(runtime.NumCPU()), time.Millisecond)
}

// limitProcesses sends SIGXCPU, once, to each process that has spent its CPU time,
// and returns the least that another has left.
func (r *Run) limitProcesses() time.Duration {
	pids, err := cgroups.GetAllPids(string(r.cgroup.Dir))
	if err != nil {
		return 0 // A cgroup went away meanwhile.
	}
	left, over := r.processCPUTime, map[int]bool{}
	for _, pid := range pids {
		if spent := r.group.workloadCPUTime(pid); spent < r.processCPUTime {
			left = min(left, r.processCPUTime-spent)
			continue
		}
		if over[pid] = true; !r.signalled[pid] {
			event := events.Describe(pid)
			event.Kind = protocol.EventCPUTime
			r.watch.Emit(event)
			_ = unix.Kill(pid, unix.SIGXCPU) // It may have ended.
		}
	}
	r.signalled = over
	return left
}

// workloadCPUTime leaves out what libcontainer spent in a process.
func (g *Group) workloadCPUTime(pid int) time.Duration {
	found, _ := g.setUpCPU.Load(pid)
	setUp, known := found.(time.Duration)
	if !known && isAgentsChild(pid) {
		return 0 // This is init, or an exec that is still being set up.
	}
	return proc.CPUTime(pid) - setUp
}

// isAgentsChild tells the first process of a container or of an exec.
func isAgentsChild(pid int) bool { return proc.StatOf(pid).Parent == unix.Getpid() }
