package events

import (
	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol"
)

// refusedFork starts the kernel's message on the first fork that it refuses in
// each cgroup. Unlike pids.events, it says where the fork was tried.
const refusedFork = "cgroup: fork rejected by pids controller in "

func (w *Watcher) refuseFork(dir cgroup.Dir) {
	if c := w.innermost(dir); c != nil {
		event := protocol.Event{Kind: protocol.EventPids}
		event.PID, event.Command = busiest(dir.Processes())
		c.emit(event)
	}
}

// checkCounters makes up for the kernel's log, which can overflow.
func (c *Watch) checkCounters() {
	if c.counts[protocol.EventOOM] == 0 && c.target.Cgroup.Value("memory.events", "oom_kill") > 0 {
		c.emit(protocol.Event{Kind: protocol.EventOOM})
	}
	// Only a container has a pids limit, and a refusal counts where the limit is.
	if c.target.Parent == nil && c.counts[protocol.EventPids] == 0 && c.target.Cgroup.Value("pids.events", "max") > 0 {
		c.emit(protocol.Event{Kind: protocol.EventPids})
	}
}
