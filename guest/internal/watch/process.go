package watch

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// maxSample bounds the processes that busiest looks at. A fork loop competes
// for the CPU, and may be over before a long look is.
const maxSample = 32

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

// busiest returns the process with the most children and threads in an even
// sample. The kernel does not say whose fork it refused, and this is the likeliest.
func busiest(pids []int) (pid int, command string) {
	// The places of two fields of /proc/PID/stat, counted from after the name.
	const parentField, threadsField = 1, 17
	step := len(pids)/maxSample + 1
	tasks := map[int]int{}
	for i := 0; i < len(pids); i++ {
		if i >= maxSample/4 && i%step != 0 {
			continue
		}
		stat := procFile(pids[i], "stat")
		fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
		if len(fields) <= threadsField {
			continue
		}
		parent, _ := strconv.Atoi(fields[parentField])
		threads, _ := strconv.Atoi(fields[threadsField])
		tasks[parent] += step
		tasks[pids[i]] += threads
	}
	for _, candidate := range pids {
		if tasks[candidate] > 0 && (pid == 0 || tasks[candidate] >= tasks[pid]) {
			pid = candidate
		}
	}
	return pid, commandOf(pid)
}
