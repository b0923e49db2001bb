package run

import (
	"cmp"
	"slices"
	"time"

	"github.com/csbx/csbx/guest/internal/proc"
)

// settleAfter is how much CPU time a meter lets pass before it takes a reading as
// final. /proc/stat is too coarse for shorter steps.
const settleAfter = time.Second

// reading is what the clocks said at one moment.
type reading struct {
	at time.Time
	// cpuTime is the scheduler's, of a cgroup or a process.
	cpuTime time.Duration
	cpus    []proc.CPU
}

func readClocks(cpuTime time.Duration) reading { return reading{time.Now(), cpuTime, proc.CPUs()} }

// meter counts CPU time from a reading on, less what the host took away. The scheduler
// charges a task for as long as it holds a vCPU, whether or not the host runs that.
type meter struct {
	last reading
	// total is the count up to last.
	total time.Duration
}

// count returns the CPU time up to a reading.
func (m *meter) count(now reading) time.Duration {
	charged := now.cpuTime - m.last.cpuTime
	total := m.total + charged - stolenOf(charged, m.last, now)
	if charged >= settleAfter {
		m.last, m.total = now, total
	}
	return max(0, total)
}

// stolenOf returns the part of some CPU time between two readings that was stolen. The
// kernel does not say which CPU that time was on, so the worst are taken first: a
// program has the benefit of the doubt, but never of more than the host took from tasks.
func stolenOf(charged time.Duration, from, to reading) (stolen time.Duration) {
	// held is how long tasks were on a CPU.
	type loss struct {
		held  time.Duration
		share float64
	}
	var losses []loss
	for i := range min(len(from.cpus), len(to.cpus)) {
		before, after := from.cpus[i], to.cpus[i]
		busy, awake := after.Busy-before.Busy, to.at.Sub(from.at)-(after.Idle-before.Idle)
		// What a sleeping CPU waited to be woken was charged to nobody.
		if taken := min(after.Stolen-before.Stolen, awake-busy); taken > 0 {
			losses = append(losses, loss{busy + taken, float64(taken) / float64(busy+taken)})
		}
	}
	slices.SortFunc(losses, func(a, b loss) int { return cmp.Compare(b.share, a.share) })
	for _, l := range losses {
		part := max(0, min(charged, l.held))
		stolen, charged = stolen+time.Duration(float64(part)*l.share), charged-part
	}
	return stolen
}
