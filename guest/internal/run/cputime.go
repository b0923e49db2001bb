package run

import (
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// processCPUTime is zero for a process that is gone.
func processCPUTime(pid int) time.Duration {
	// This is the id that clock_getcpuclockid gives.
	const schedulerClock = 2
	var spent unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|schedulerClock), &spent)
	return time.Duration(spent.Nano())
}

// LimitProcesses sends SIGXCPU to each process that has spent limit, until the
// container has ended. It is for a profile whose CPU time has a fraction of a
// second. RLIMIT_CPU has none, and so only backs this up.
func (g *Group) LimitProcesses(limit time.Duration, ended <-chan struct{}) {
	// The scheduler adds up CPU time only about this often.
	const tick = 4 * time.Millisecond
	warned := map[int]bool{}
	for left := limit; ; {
		select {
		case <-ended:
			return
		case <-time.After(max(soonestUseOf(left), tick)):
		}
		left = limit
		over := map[int]bool{}
		for _, pid := range g.root.processes() {
			if spent := g.workloadCPUTime(pid); spent < limit {
				left = min(left, limit-spent)
				continue
			}
			if over[pid] = true; !warned[pid] {
				event := g.container.Watcher.Describe(pid)
				event.Kind = protocol.EventCPUTime
				g.Watch.Emit(event)
				_ = unix.Kill(pid, unix.SIGXCPU) // It may have ended.
			}
		}
		warned = over
	}
}

// workloadCPUTime leaves out what libcontainer spent in a process.
func (g *Group) workloadCPUTime(pid int) time.Duration {
	found, _ := g.setUpCPU.Load(pid)
	setUp, known := found.(time.Duration)
	if !known && isAgentsChild(pid) {
		return 0 // This is init, or an exec that is still being set up.
	}
	return processCPUTime(pid) - setUp
}

// processes lists those of the cgroup and of all below it.
func (c cgroup) processes() (pids []int) {
	// A cgroup that goes away meanwhile has none.
	_ = filepath.WalkDir(string(c), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			for field := range strings.FieldsSeq(readFile(path + "/cgroup.procs")) {
				pid, _ := strconv.Atoi(field) // The kernel wrote it.
				pids = append(pids, pid)
			}
		}
		return nil
	})
	return pids
}
