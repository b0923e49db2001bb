package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/units"
)

// guard is what a reader needs to know of a kind of event.
type guard struct {
	// action completes a sentence about the process. A %s takes the detail.
	action string
	remedy string
	// advice takes its place for a limit that a flag has set.
	advice string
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
		advice:  "use less memory",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventCPUTime: {
		action:  "reached the CPU-time limit",
		remedy:  "look for an endless loop, or raise limits.cpu_time",
		advice:  "look for an endless loop",
		signals: []syscall.Signal{syscall.SIGXCPU, syscall.SIGKILL},
	},
	protocol.EventWallClock: {
		action:  "was killed at the wall-clock limit",
		remedy:  "look for a hang, or raise limits.wall_clock",
		advice:  "look for a hang",
		signals: []syscall.Signal{syscall.SIGKILL},
	},
	protocol.EventOutput: {
		action:  "was killed at the output limit",
		advice:  "look for a loop that prints",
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
	protocol.EventCrash:     {},
	protocol.EventSanitizer: {},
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
	case isBug(event):
		return crashRemedy(event)
	case isAtCeiling(event):
		return "give the container a memory limit, or raise max_memory or default_memory in config.toml"
	case isAtContainerLimit(event):
		return "all of the container's processes share that, so run less at once, or raise the container's limit"
	case guards[event.Kind].advice != "" && strings.HasPrefix(event.Detail, "--"):
		return guards[event.Kind].advice + ", or allow more than " + event.Detail
	case event.Kind != protocol.EventSyscall:
		return guards[event.Kind].remedy
	case profile == "":
		return "the container's own seccomp profile forbids it"
	case strings.Contains(event.Detail, "("):
		return "build for x86-64, the only system call ABI that is allowed"
	case faultOf(event).Argument == protocol.LeakCheckFlag:
		return "that starts a leak check, which needs the profile c-debug, and --sanitize in /.csbx/run; or do without it, by detect_leaks=0 in LSAN_OPTIONS"
	case isForSymbolizer(event):
		return "its sanitizer starts a symbolizer, for which c-run has no child processes; leave that unset, or use /.csbx/run --sanitize under c-debug"
	}
	switch event.Detail {
	case "ptrace":
		return "use the profile c-debug for debuggers and tracers, and give /.csbx/run the option --sanitize"
	case "personality":
		return "a debugger needs the profile c-debug, and fixed addresses need kernel.aslr = false in a file that extends it"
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

func isAtContainerLimit(event protocol.Event) bool {
	return event.Kind == protocol.EventOOM && event.ContainerLimit > 0
}

// result judges the run with that number, which is 0 for the container. line is for
// its stderr, and is empty if an inner run has printed all there is to say.
func (h *history) result(number int) (r Result, line string) {
	h = h.withFindingsMerged()
	r = Result{Outcome: Running, Events: []Event{}, Truncated: h.truncated}
	for _, event := range h.events {
		r.Events = append(r.Events, Event{event, remedy(event, h.Profile)})
	}
	if h.failure != "" {
		r.Outcome, r.Verdict = Lost, "the sandbox was lost: "+h.failure
		return r, "csbx: " + r.Verdict
	}
	if h.exit != nil {
		r.Outcome, r.Usage = Exited, usageOf(*h.exit)
		r.Ending = &Ending{ExitStatus: h.exit.Status, Signal: unix.SignalName(syscall.Signal(h.exit.Signal))}
	}
	events, told := h.telling(number)
	if len(events) == 0 {
		return r, ""
	}
	// With no cause it is the first that killed a child, or else the first of all, since
	// later ones tend to follow from it.
	chief := events[max(0, slices.IndexFunc(events, canKill))]
	if cause, own := h.cause(number); own != nil {
		chief, events, told = cause, own, cause.Run != number
		r.Cause = cause.Kind
		// An init or a shell may have turned the signal into a status.
		r.Signal = cmp.Or(r.Signal, unix.SignalName(syscall.Signal(r.ExitStatus-128)))
		if !isBug(cause) {
			r.Outcome = Stopped
		}
	}
	if r.Verdict = verdict(chief, len(events)-1, h.Profile); told {
		return r, ""
	}
	return r, "csbx: " + r.Verdict
}

func (h *history) eventsWhere(holds func(protocol.Event) bool) []protocol.Event {
	return slices.DeleteFunc(slices.Clone(h.events), func(e protocol.Event) bool { return !holds(e) })
}

// telling returns the events that a run's stderr has not been told of, or else all.
func (h *history) telling(number int) (events []protocol.Event, told bool) {
	// An exec's line went to another stderr than the container's.
	if events = h.eventsWhere(func(e protocol.Event) bool { return e.Run == number || number == 0 && e.Exec }); len(events) > 0 {
		return events, false
	}
	return h.events, true
}

// cause returns the event that accounts for a run's status, and all of the same run's.
//
// The events of an inner run count only if its status was passed on. Or a judge that
// is killed would seem to have met its last test's limit.
func (h *history) cause(number int) (protocol.Event, []protocol.Event) {
	if h.exit != nil {
		for _, run := range []int{cmp.Or(h.exit.EndedBy, number), number} {
			events := h.eventsWhere(func(e protocol.Event) bool { return e.Run == run })
			if cause, found := lastFatal(events, h.exit.Status); found {
				return cause, events
			}
		}
	}
	return protocol.Event{}, nil
}

// lastFatal returns the last event that gives an exit status.
func lastFatal(events []protocol.Event, status int) (protocol.Event, bool) {
	for _, event := range slices.Backward(events) {
		if slices.Contains(guards[event.Kind].signals, syscall.Signal(status-128)) {
			return event, true
		}
	}
	// After the guards: a full disk ends a process with a crash's signal.
	for _, event := range slices.Backward(events) {
		if isCrashWith(event, status) {
			return event, true
		}
	}
	// After the crashes: a program may go on from a finding, and then abort by itself.
	for _, event := range slices.Backward(events) {
		if isFindingWith(event, status) {
			return event, true
		}
	}
	return protocol.Event{}, false
}

func canKill(e protocol.Event) bool {
	return guards[e.Kind].signals != nil || e.Kind == protocol.EventCrash || isFindingWith(e, faultOf(e).ExitStatus)
}

// isBug tells the events that are the program's own doing from those of a guard.
func isBug(e protocol.Event) bool {
	return e.Kind == protocol.EventCrash || e.Kind == protocol.EventSanitizer
}

func verdict(chief protocol.Event, others int, profile string) string {
	text := describe(chief)
	if others > 0 {
		text += fmt.Sprintf(" (and %d more in the report)", others)
	}
	if remedy := remedy(chief, profile); remedy != "" {
		text += "; " + remedy
	}
	if caller := describeCaller(chief); caller != "" && chief.Kind == protocol.EventSyscall {
		text += "; " + caller
	}
	return text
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
	case event.Kind == protocol.EventSanitizer:
		return name + " " + describeFinding(event)
	case event.Command != "":
		subject = fmt.Sprintf("%s (pid %d)", name, event.PID)
	case event.PID != 0:
		subject = fmt.Sprintf("pid %d", event.PID)
	}
	if isAtCeiling(event) {
		return fmt.Sprintf("%s was killed at the %d MiB that its VM has for containers", subject, event.Ceiling>>20)
	}
	if isAtContainerLimit(event) {
		return subject + " was killed at the container's memory limit of " + units.FormatSize(event.ContainerLimit)
	}
	action := guards[event.Kind].action
	if event.Detail == "" {
		action = strings.TrimSuffix(action, " (%s)")
	}
	return subject + " " + strings.Replace(action, "%s", event.Detail, 1)
}
