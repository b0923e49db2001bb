package events

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxSample bounds the processes that busiest looks at. A fork loop competes
// for the CPU, and may be over before a long look is.
const maxSample = 16

// Describe returns an event with the process filled in, as far as it is known.
// For a profile's init, or the waiter of a run, it describes the command, which
// is the first child.
func Describe(pid int) protocol.Event {
	for strings.HasPrefix(proc.Read(pid, "cmdline"), protocol.ConfinementDir+"/") {
		child := firstChild(pid)
		if child == 0 {
			break
		}
		pid = child
	}
	return protocol.Event{PID: pid, Command: proc.Command(pid)}
}

// firstChild returns the child of a process that has the next pid after its own, or zero.
func firstChild(parent int) (first int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid > parent && (first == 0 || pid < first) && proc.StatOf(pid).Parent == parent {
			first = pid
		}
	}
	return first
}

// busiest returns the process with the most children and threads among the
// newest. The kernel does not say whose fork it refused, and this is the likeliest.
func busiest(pids []int) (pid int, command string) {
	slices.Sort(pids)
	tasks := map[int]int{}
	for _, sampled := range pids[max(0, len(pids)-maxSample):] {
		stat := proc.StatOf(sampled)
		tasks[stat.Parent]++
		tasks[sampled] += stat.Threads
	}
	// Of equals it takes the newest, and so a command before its init.
	for _, candidate := range pids {
		if tasks[candidate] > 0 && (pid == 0 || tasks[candidate] >= tasks[pid]) {
			pid = candidate
		}
	}
	return pid, proc.Command(pid)
}
