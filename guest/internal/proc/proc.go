// Package proc reads what the guest's kernel says of a process, and enters its
// namespaces. One that is gone gives zero values.
//
// prometheus/procfs lacks a zombie's status, and compiles some twenty regular
// expressions at each start of the agent, which is each start of a process.
package proc

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// Path returns that of a process's file.
func Path(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

// Read returns the start of a process's file.
func Read(pid int, name string) string {
	// The list of groups in status, which comes before the pids, can be that long.
	const limit = 1 << 20
	file, err := os.Open(Path(pid, name))
	if err != nil {
		return ""
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, limit))
	return string(content)
}

// Command returns the kernel's name for a process.
func Command(pid int) string { return strings.TrimSuffix(Read(pid, "comm"), "\n") }

// Words are those of a line that the kernel wrote.
type Words []string

// Number is zero where there is none.
func (w Words) Number(index int) int {
	if index >= len(w) {
		return 0
	}
	number, _ := strconv.Atoi(w[index])
	return number
}

// Status is /proc/PID/status, by the keys of its lines.
type Status map[string]Words

// StatusOf reads a process's.
func StatusOf(pid int) Status { return ParseStatus(Read(pid, "status")) }

// ParseStatus takes the text of the file.
func ParseStatus(text string) Status {
	status := Status{}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		status[key] = strings.Fields(value)
	}
	return status
}

// Stat is a part of /proc/PID/stat.
type Stat struct {
	Command, State  string
	Parent, Threads int
	// Exiting says that it has begun to exit.
	Exiting bool
	// CPUTime is in whole ticks of 10 ms.
	CPUTime time.Duration
	// WaitStatus is a zombie's.
	WaitStatus unix.WaitStatus
}

// StatOf reads a process's.
func StatOf(pid int) Stat {
	// The name is in brackets, and may hold any byte.
	text := Read(pid, "stat")
	start, end := strings.IndexByte(text, '('), strings.LastIndexByte(text, ')')
	words := Words(strings.Fields(text[end+1:]))
	if len(words) == 0 {
		return Stat{}
	}
	// These are the numbers of the fields in proc_pid_stat(5).
	const state, parent, flags, userTime, systemTime, threads, exitCode = 3, 4, 9, 14, 15, 20, 52
	const exiting = 0x4 // PF_EXITING
	field := func(number int) int { return words.Number(number - state) }
	return Stat{
		Command: text[start+1 : end], State: words[0], Parent: field(parent), Threads: field(threads),
		Exiting: field(flags)&exiting != 0, CPUTime: tick * time.Duration(field(userTime)+field(systemTime)),
		WaitStatus: unix.WaitStatus(field(exitCode)),
	}
}

// CPUTime returns what the scheduler has counted for all threads of a process.
func CPUTime(pid int) time.Duration {
	// This is the id that clock_getcpuclockid gives.
	const schedulerClock = 2
	var spent unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|schedulerClock), &spent)
	return time.Duration(spent.Nano())
}

// ExitOf gives a wait status as a shell would, and keeps its signal.
func ExitOf(status unix.WaitStatus) protocol.Exit {
	if status.Signaled() {
		return protocol.Exit{Status: 128 + int(status.Signal()), Signal: int(status.Signal())}
	}
	return protocol.Exit{Status: status.ExitStatus()}
}

// InNamespace runs work on a thread in a namespace, whose kind is named as in
// /proc/PID/ns. The sockets that it makes stay there.
//
// The thread goes back afterwards instead of ending, because it may be the
// one that started a process, whose parent-death signal would fire.
func InNamespace(kind string, namespace *os.File, work func() error) error {
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/" + kind)
	if err == nil {
		defer home.Close()
		err = unix.Setns(int(namespace.Fd()), 0)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the %s namespace: %w", kind, err)
	}
	result := work()
	if err := unix.Setns(int(home.Fd()), 0); err != nil {
		return errors.Join(result, fmt.Errorf("leave the %s namespace: %w", kind, err))
	}
	runtime.UnlockOSThread()
	return result
}
