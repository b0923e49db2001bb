package protocol

import "time"

// EventKind names a guard that a workload ran into.
type EventKind string

// The kinds of event.
const (
	EventSyscall   EventKind = "denied-syscall"
	EventOOM       EventKind = "oom"
	EventPids      EventKind = "pids-limit"
	EventCPUTime   EventKind = "cpu-time-limit"
	EventWallClock EventKind = "wall-clock-limit"
	EventOutput    EventKind = "output-limit"
	EventDisk      EventKind = "disk-limit"
	EventName      EventKind = "denied-name"
	EventAddress   EventKind = "denied-address"
	// EventDiskFull is for writes that a disk of the host did not take. With no
	// Detail, they were to the scratch disk, whose place only the host knows.
	EventDiskFull EventKind = "disk-full"
	// EventOwnerStopped is for a container that is killed because the one whose
	// VM it shares has stopped. Detail is that one's id.
	EventOwnerStopped EventKind = "owner-stopped"
	// EventCrash is no guard's doing, but is reported as those are.
	EventCrash EventKind = "crash"
	// EventSanitizer is for a bug that a sanitizer, libFuzzer or valgrind has found.
	// Detail is the tool's own name for it.
	EventSanitizer EventKind = "sanitizer"
)

// Event is one meeting of a workload with a guard. Its text may have been
// chosen by the workload, and is escaped before a person sees it.
type Event struct {
	Kind EventKind `json:"kind"`
	// Detail is what was denied: a system call, a name, an address or a path.
	Detail string `json:"detail,omitempty"`
	// PID and Command identify the process in the guest, where it is known.
	PID     int    `json:"pid,omitempty"`
	Command string `json:"command,omitempty"`
	// Run is the number of the innermost run that the process was in, if any.
	// Exec says that this run is an exec, or was started by one.
	Run  int  `json:"run,omitempty"`
	Exec bool `json:"exec,omitempty"`
	// Ceiling is set for a kill at the memory that the VM has for all of its
	// containers, and is that amount.
	Ceiling int64 `json:"ceilingBytes,omitempty"`
	// ContainerLimit is set for a run's process that was killed at the memory limit of
	// its container, which others helped to fill, and is that limit.
	ContainerLimit int64 `json:"containerLimitBytes,omitempty"`
	// Fault is nil but for a crash, a finding, and a denied call under a profile.
	*Fault
}

// Exit is how a process ended. Its output has been sent by then, and so has
// all that it wrote to shared files.
type Exit struct {
	// Status is the exit code, or 128 plus the signal that ended the process.
	Status int `json:"status"`
	// Signal is that signal, where it is known to be one.
	Signal int `json:"signal,omitempty"`
	// EndedBy is the number of an inner run whose status this one passes on.
	EndedBy int `json:"endedBy,omitempty"`
	// The rest covers a whole container, or a whole run.
	CPUTime    time.Duration `json:"cpuTime,omitempty"`
	WallTime   time.Duration `json:"wallTime,omitempty"`
	PeakMemory uint64        `json:"peakMemory,omitempty"`
}

// Notice is a message from the guest on a [StreamProcess]. It has an Event, a
// Run, or an Exit, which is the last.
type Notice struct {
	Event *Event `json:"event,omitempty"`
	Exit  *Exit  `json:"exit,omitempty"`
	// Run alone goes to a container's stand-in, which answers with a receipt.
	// With Exit, it is the result of the process that has ended.
	Run *RunResult `json:"run,omitempty"`
	// Sent comes with Exit, and counts the bytes of each output. A stream that
	// is cut short ends just as a whole one does, and may do so after the Exit.
	Sent map[StreamKind]int64 `json:"sent,omitempty"`
}

// WindowSize is the size of a terminal.
type WindowSize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Command is a message from the host on a [StreamProcess]. One field is set.
type Command struct {
	Signal int         `json:"signal,omitempty"`
	Resize *WindowSize `json:"resize,omitempty"`
	// Broken says that nobody reads this output any longer, so that the
	// process's next write to it fails as it would on a pipe.
	Broken  StreamKind  `json:"broken,omitempty"`
	Receipt *RunReceipt `json:"receipt,omitempty"`
}
