package report

import (
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/csbx/csbx/pkg/protocol"
)

// guard is what a reader needs to know of a kind of event.
type guard struct {
	// action completes a sentence about the process. A %s takes the detail.
	action string
	remedy string
	// signals are those with which the guard ends a process.
	signals []syscall.Signal
}

var guards = map[protocol.EventKind]guard{
	protocol.EventSyscall: {
		action:  "was killed for the denied system call %s",
		signals: []syscall.Signal{syscall.SIGSYS},
	},
	protocol.EventOOM: {
		action:  "was killed at the memory limit",
		remedy:  "use less memory, or raise the limit",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventCPUTime: {
		action:  "reached the CPU-time limit",
		remedy:  "look for an endless loop, or raise limits.cpu_time",
		signals: []syscall.Signal{syscall.SIGXCPU, syscall.SIGKILL},
	},
	protocol.EventWallClock: {
		action:  "was killed at the wall-clock limit",
		remedy:  "look for a hang, or raise limits.wall_clock",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventOutput: {
		action:  "was killed at the output limit",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventPids: {
		action: "reached the limit on processes and threads",
		remedy: "start fewer at once, or raise the pids limit",
	},
	protocol.EventDisk: {
		action: "reached the disk limit (%s)",
		remedy: "write less, or raise disk.size",
	},
	protocol.EventDiskFull: {
		action:  "lost writes to a full or failing disk of the host (%s)",
		remedy:  "free space on that disk",
		signals: []syscall.Signal{syscall.SIGBUS},
	},
	protocol.EventOwnerStopped: {
		action:  "was killed because container %s, whose VM it shared, has stopped",
		remedy:  "start that one first, and stop it last",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventCrash: {},
	protocol.EventName: {
		action: "was denied the name %s",
		remedy: "list it with --allow-egress if it is needed",
	},
	protocol.EventAddress: {
		action: "was denied the address %s",
		remedy: "list it with --allow-egress if it is needed",
	},
}

func remedy(event protocol.Event, profile string) string {
	switch {
	case event.Kind == protocol.EventCrash:
		return crashRemedy(event)
	case isAtCeiling(event):
		return "give the container a memory limit, which sizes its VM, or raise default_memory in config.toml"
	case event.Kind != protocol.EventSyscall:
		return guards[event.Kind].remedy
	case profile == "":
		return "the container's own seccomp profile forbids it"
	case strings.Contains(event.Detail, "("):
		return "build for x86-64, the only numbering that is allowed"
	case faultOf(event).Argument == "PR_SET_PTRACER":
		return "a leak check needs the profile c-debug; elsewhere keep detect_leaks=0 in LSAN_OPTIONS"
	}
	switch event.Detail {
	case "ptrace":
		return "use the profile c-debug for debuggers and leak checks, or set ASAN_OPTIONS=detect_leaks=0"
	case "personality":
		return "use the profile c-debug to run a debugger"
	case "fork", "vfork", "clone":
		return "c-run allows no child processes, so use c-build; no profile allows new namespaces"
	case "socket", "socketpair":
		return "c-run allows no sockets, and c-build only Unix, TCP and UDP ones"
	case "kexec_load", "kexec_file_load", "init_module", "finit_module", "create_module", "delete_module", "perf_event_open":
		return "no profile allows it, so remove the call"
	case "ioctl", "prctl":
		return "the profile allows only some of its requests, so remove this one"
	}
	return "remove the call, or allow it in a profile file"
}

func isAtCeiling(event protocol.Event) bool {
	return event.Kind == protocol.EventOOM && event.Ceiling > 0
}

// conclude sets the cause and the verdict from what has been added.
func (r *Report) conclude() {
	if r.Outcome == Lost {
		r.Verdict = "the sandbox was lost: " + r.failure
		return
	}
	if len(r.Events) == 0 {
		return
	}
	chief, fatal := r.chiefEvent()
	if fatal {
		r.Cause = chief.Kind
		// No guard has stopped a command that crashes.
		if chief.Kind != protocol.EventCrash {
			r.Outcome = Stopped
		}
	}
	r.Verdict = describe(chief.Event)
	if others := len(r.Events) - 1; others > 0 {
		r.Verdict += fmt.Sprintf(" (and %d more in the report)", others)
	}
	if chief.Remedy != "" {
		r.Verdict += "; " + chief.Remedy
	}
	if caller := describeCaller(chief.Event); caller != "" && chief.Kind == protocol.EventSyscall {
		r.Verdict += "; " + caller
	}
}

// chiefEvent returns the last event that accounts for the exit status. Failing
// that it returns the first that killed a child, or else the first of all,
// since later ones tend to follow from it.
func (r *Report) chiefEvent() (chief Event, fatal bool) {
	if r.Usage != nil {
		for _, event := range slices.Backward(r.Events) {
			if slices.Contains(guards[event.Kind].signals, syscall.Signal(r.ExitStatus-128)) {
				return event, true
			}
		}
		// After the guards: a full disk ends a process with a crash's signal.
		for _, event := range slices.Backward(r.Events) {
			if isCrashWith(event.Event, r.ExitStatus) {
				return event, true
			}
		}
	}
	killed := slices.IndexFunc(r.Events, func(e Event) bool { return guards[e.Kind].signals != nil || e.Kind == protocol.EventCrash })
	return r.Events[max(killed, 0)], false
}

// Explain returns an event and its remedy as a line for stderr.
func Explain(event protocol.Event) string {
	return "csbx: " + describe(printable(event)) + "; " + remedy(event, "")
}

func describe(event protocol.Event) string {
	subject, name := "the container", `"`+strings.ReplaceAll(event.Command, `"`, `\"`)+`"`
	switch {
	case event.Kind == protocol.EventCrash:
		return name + " " + describeCrash(event)
	case event.Command != "":
		subject = fmt.Sprintf("%s (pid %d)", name, event.PID)
	case event.PID != 0:
		subject = fmt.Sprintf("pid %d", event.PID)
	}
	if isAtCeiling(event) {
		return fmt.Sprintf("%s was killed at the %d MiB that its VM has for containers", subject, event.Ceiling>>20)
	}
	action := guards[event.Kind].action
	if event.Detail == "" {
		action = strings.TrimSuffix(action, " (%s)")
	}
	return subject + " " + strings.Replace(action, "%s", event.Detail, 1)
}
