package run

import (
	"errors"
	"slices"
	"strconv"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol"
)

func (r *Run) limitMemory() error {
	if r.Limits.Memory == 0 {
		return nil
	}
	return errors.Join(r.cgroup.Write("memory.oom.group", "1"), r.cgroup.Write("memory.max", strconv.FormatInt(r.Limits.Memory, 10)))
}

// ranOut tells whether a cgroup's own limit has ever called for a kill.
func ranOut(dir cgroup.Dir) bool { return dir.Value("memory.events.local", "oom") > 0 }

// blameOOM says whose limit a process of the run was killed at. The kernel takes the
// largest process below the limit that is met, however far that is from its own.
func (r *Run) blameOOM(event protocol.Event) protocol.Event {
	event.Detail = ""
	hadRoom := false
	for around := r; around != r.group.whole; around = around.outer {
		if around.Limits.Memory == 0 {
			continue
		}
		if ranOut(around.cgroup.Dir) {
			event.Detail = around.Limits.Flag(protocol.LimitMemory)
			return event
		}
		hadRoom = true
	}
	// A run with no limit that has filled the container nearly alone has itself to blame.
	limit := r.group.limits().Memory
	if event.Ceiling == 0 && ranOut(r.group.container.Cgroup) && (hadRoom || r.cgroup.Amount("memory.peak") < limit/10*9) {
		event.ContainerLimit = limit
	}
	return event
}

// checkOOM stops a run that was killed as a whole for its memory. The kernel's
// events may all have gone to inner runs. The caller holds control.
func (r *Run) checkOOM() {
	if r.Limits.Memory == 0 || r.cgroup.Value("memory.events.local", "oom_group_kill") == 0 {
		return
	}
	r.noting.Lock()
	noted := slices.ContainsFunc(r.events, func(e protocol.Event) bool { return e.Kind == protocol.EventOOM && e.Run == r.number })
	r.noting.Unlock()
	switch {
	case noted:
		r.stopped = true
	case r.endedBy(r.exit) == 0: // Otherwise a waiter has outlived the kill, and told of it.
		r.stop(protocol.EventOOM, protocol.LimitMemory)
	}
}
