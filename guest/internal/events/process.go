package events

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// maxSample bounds the processes that busiest looks at. A fork loop competes
// for the CPU, and may be over before a long look is.
const maxSample = 16

func procFile(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return strings.TrimSuffix(string(data), "\n")
}

// commandOf returns the name of a process, or "" if it is gone.
func commandOf(pid int) string { return procFile(pid, "comm") }

// liveCgroup returns the cgroup of a process, or "" if it is gone.
func liveCgroup(pid int) string {
	_, cgroup, _ := strings.Cut(procFile(pid, "cgroup"), "0::")
	return cgroup
}

// parentAndThreads returns zeros for a process that is gone.
func parentAndThreads(pid int) (parent, threads int) {
	// The places of the two in /proc/PID/stat, counted from after the name.
	const parentField, threadsField = 1, 17
	stat := procFile(pid, "stat")
	if fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:]); len(fields) > threadsField {
		parent, _ = strconv.Atoi(fields[parentField])
		threads, _ = strconv.Atoi(fields[threadsField])
	}
	return parent, threads
}

// firstChild returns the child of a process that has the next pid after its own, or zero.
func firstChild(parent int) (first int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid > parent && (first == 0 || pid < first) {
			if its, _ := parentAndThreads(pid); its == parent {
				first = pid
			}
		}
	}
	return first
}

// busiest returns the process with the most children and threads among the
// newest. The kernel does not say whose fork it refused, and this is the likeliest.
func busiest(pids []int) (pid int, command string) {
	tasks := map[int]int{}
	for _, sampled := range pids[max(0, len(pids)-maxSample):] {
		parent, threads := parentAndThreads(sampled)
		tasks[parent]++
		tasks[sampled] += threads
	}
	// Of equals it takes the newest, and so a command before its init.
	for _, candidate := range pids {
		if tasks[candidate] > 0 && (pid == 0 || tasks[candidate] >= tasks[pid]) {
			pid = candidate
		}
	}
	return pid, commandOf(pid)
}
