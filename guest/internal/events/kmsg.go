package events

import (
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/memlimit"
	"github.com/csbx/csbx/pkg/protocol"
)

func (w *Watcher) openKernelLog() error {
	// Only with this does the kernel say that a signal came from RLIMIT_CPU.
	if err := os.WriteFile("/proc/sys/kernel/print-fatal-signals", []byte("1"), 0); err != nil {
		return err
	}
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/kmsg: %w", err)
	}
	if _, err := unix.Seek(fd, 0, io.SeekEnd); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	kernelMessages() // Now, so that a snapshot has them.
	w.kernel = newSource(fd, &w.mu, nil, w.handleKernelRecord)
	return nil
}

func (w *Watcher) handleKernelRecord(record []byte) {
	message := kernelMessage(string(record))
	if event, ok := parseKernelMessage(message); ok {
		if event.Kind == protocol.EventOOM && w.atCeiling {
			event.Ceiling = memlimit.Bytes()
		}
		w.route(event)
	} else if reason, ok := strings.CutPrefix(message, "oom-kill:"); ok {
		w.atCeiling = isCeiling(reason)
	} else if device := failedDevice(message); device != "" {
		w.failDevice(device)
	} else if name, ok := strings.CutPrefix(message, refusedFork); ok {
		w.refuseFork(cgroup.Root.Join(name))
	}
}

// kernelMessages are the messages that report a guard.
// They are compiled on first use, because the agent starts anew in each container.
var kernelMessages = sync.OnceValue(func() map[protocol.EventKind]*regexp.Regexp {
	return map[protocol.EventKind]*regexp.Regexp{
		protocol.EventOOM:     regexp.MustCompile(`^(?:Memory cgroup o|O)ut of memory[^:]*: Killed process (?P<pid>\d+) \((?P<command>.*)\) total-vm:`),
		protocol.EventCPUTime: regexp.MustCompile(`^CPU Watchdog Timeout \(\w+\): (?P<command>.*)\[(?P<pid>\d+)\]$`),
	}
})

// kernelMessage returns the message in a record of /dev/kmsg, which is
// "priority,...;message\n", if it is the kernel's own.
func kernelMessage(record string) string {
	line, _, _ := strings.Cut(record, "\n")
	prefix, message, _ := strings.Cut(line, ";")
	// What a process writes to the log has a facility, and so a higher priority.
	if priority, _, _ := strings.Cut(prefix, ","); len(priority) != 1 || priority > "7" {
		return ""
	}
	return message
}

// isCeiling tells from the kernel's reason for a kill whether the memory of the
// whole VM ran out, and not that of a container or a run.
func isCeiling(reason string) bool {
	scope, _, _ := strings.Cut(reason, ",task_memcg=")
	return strings.HasSuffix(scope, ",global_oom") || strings.HasSuffix(scope, ",oom_memcg="+memlimit.Cgroup.Name())
}

// failedDevice returns the device on which the block layer reports a failed
// request, or "". Nothing else tells of one that no process waits for.
func failedDevice(message string) string {
	for _, start := range []string{"I/O error, dev ", "critical space allocation error, dev "} {
		if rest, ok := strings.CutPrefix(message, start); ok {
			device, _, _ := strings.Cut(rest, ",")
			return device
		}
	}
	return ""
}

func parseKernelMessage(message string) (protocol.Event, bool) {
	for kind, pattern := range kernelMessages() {
		match := pattern.FindStringSubmatch(message)
		if match == nil {
			continue
		}
		pid, err := strconv.Atoi(match[pattern.SubexpIndex("pid")])
		// The log has \xNN for a backslash and for all that does not print.
		command := match[pattern.SubexpIndex("command")]
		if plain, err := strconv.Unquote(`"` + strings.ReplaceAll(command, `"`, `\"`) + `"`); err == nil {
			command = plain
		}
		return protocol.Event{Kind: kind, PID: pid, Command: command}, err == nil
	}
	return protocol.Event{}, false
}
