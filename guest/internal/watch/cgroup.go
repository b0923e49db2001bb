package watch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

func (w *Watcher) openCgroups() error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init1", err)
	}
	w.cgroups = newSource(fd, &w.mu, 0, func([]byte) {
		for c := range w.watches {
			c.checkPids()
		}
	})
	return nil
}

func (c *Watch) file(name string) string { return filepath.Join(cgroupRoot, c.target.Cgroup, name) }

func (c *Watch) watchPids() error {
	wd, err := unix.InotifyAddWatch(c.watcher.cgroups.fd, c.file("pids.events"), unix.IN_MODIFY)
	switch {
	case errors.Is(err, unix.ENOENT):
		// With no pids controller there is no limit to meet.
	case err != nil:
		return fmt.Errorf("watch pids.events: %w", err)
	default:
		c.pidsWatch = wd
	}
	return nil
}

func (c *Watch) unwatchPids() {
	if c.pidsWatch != 0 {
		_, _ = unix.InotifyRmWatch(c.watcher.cgroups.fd, uint32(c.pidsWatch))
		c.pidsWatch = 0
	}
}

// checkPids reports the first refused fork, and stops there: a fork loop
// would keep the agent busy with the rest.
func (c *Watch) checkPids() {
	if c.pidsWatch == 0 || c.counter("pids.events", "max") == 0 {
		return
	}
	c.unwatchPids()
	event := protocol.Event{Kind: protocol.EventPids}
	event.PID, event.Command = busiest(processesOf(c.target.Cgroup))
	c.emit(event)
}

// counter returns a value from a cgroup file of "key value" lines, or zero.
func (c *Watch) counter(file, key string) int {
	data, _ := os.ReadFile(c.file(file))
	for line := range strings.Lines(string(data)) {
		if value, ok := strings.CutPrefix(line, key+" "); ok {
			n, _ := strconv.Atoi(strings.TrimSpace(value))
			return n
		}
	}
	return 0
}

// processesOf lists the processes of a cgroup in order of pid.
func processesOf(cgroup string) []int {
	data, _ := os.ReadFile(filepath.Join(cgroupRoot, cgroup, "cgroup.procs"))
	var pids []int
	for field := range strings.FieldsSeq(string(data)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return pids
}
