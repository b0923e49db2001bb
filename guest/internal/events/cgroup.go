package events

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
)

// refusedFork starts the kernel's message on the first fork that it refuses in
// each cgroup. Unlike pids.events, it says where the fork was tried.
const refusedFork = "cgroup: fork rejected by pids controller in "

func (c *Watch) file(name string) string { return filepath.Join(cgroupRoot, c.target.Cgroup, name) }

func (w *Watcher) refuseFork(cgroup string) {
	if c := w.innermost(cgroup); c != nil {
		event := protocol.Event{Kind: protocol.EventPids}
		event.PID, event.Command = busiest(processesOf(cgroup))
		c.emit(event)
	}
}

// checkCounters makes up for the kernel's log, which can overflow.
func (c *Watch) checkCounters() {
	if c.counts[protocol.EventOOM] == 0 && c.counter("memory.events", "oom_kill") > 0 {
		c.emit(protocol.Event{Kind: protocol.EventOOM})
	}
	// Only a container has a pids limit, and a refusal counts where the limit is.
	if c.target.Parent == nil && c.counts[protocol.EventPids] == 0 && c.counter("pids.events", "max") > 0 {
		c.emit(protocol.Event{Kind: protocol.EventPids})
	}
}

// counter returns a value from a cgroup file of "key value" lines, or zero.
func (c *Watch) counter(file, key string) int {
	data, _ := os.ReadFile(c.file(file))
	for line := range strings.Lines(string(data)) {
		if value, ok := strings.CutPrefix(line, key+" "); ok {
			n, _ := strconv.Atoi(strings.TrimSpace(value))
			return n
		}
	}
	return 0
}

// processesOf lists the processes of a cgroup in order of pid.
func processesOf(cgroup string) []int {
	data, _ := os.ReadFile(filepath.Join(cgroupRoot, cgroup, "cgroup.procs"))
	var pids []int
	for field := range strings.FieldsSeq(string(data)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return pids
}
