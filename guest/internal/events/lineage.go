package events

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
)

// The kernel's process connector, from linux/connector.h and linux/cn_proc.h.
const (
	connectorProcesses = 1
	connectorListen    = 1
	processFork        = 1
	processExec        = 2
	processDump        = 0x40000000
)

type connectorHeader struct {
	Index, Value, Sequence, Ack uint32
	Length, Flags               uint16
}

type processMessage struct {
	Netlink   unix.NlMsghdr
	Connector connectorHeader
	What, CPU uint32
	Time      uint64
	// Process is the parent of a fork, the caller of exec, or the one that dumps.
	Thread, Process uint32
	// NewThread is what a fork made: a process or a thread.
	NewThread uint32
}

// lineage knows the cgroups of processes that are gone. A record names only a
// pid, and a killed process is often reaped before the record is read. It
// costs a message for each fork, so it runs only in a guest that has had
// a run, or several containers at once.
type lineage struct {
	forks *source
	// cgroups has at most an entry for each pid, replaced when that is reused.
	cgroups map[int]cgroup.Dir
}

func (w *Watcher) followLineage(added *Watch) error {
	l, unknown := &w.lineage, []*Watch{added}
	if l.forks == nil {
		fd, err := listen(unix.NETLINK_CONNECTOR, connectorProcesses)
		if err != nil {
			return fmt.Errorf("open the process connector: %w", err)
		}
		request, _ := binary.Append(nil, binary.NativeEndian, connectorHeader{Index: connectorProcesses, Value: connectorProcesses, Length: 4}) // It has a fixed size.
		if err := send(fd, unix.NLMSG_DONE, binary.NativeEndian.AppendUint32(request, connectorListen)); err != nil {
			return errors.Join(fmt.Errorf("listen to the process connector: %w", err), unix.Close(fd))
		}
		l.forks = newSource(fd, &w.mu, nil, w.handleProcess)
		unknown = slices.Collect(maps.Keys(w.watches))
	}
	l.forks.drain()
	for _, c := range unknown {
		if c.target.Parent == nil {
			for _, pid := range append(c.target.Cgroup.Processes(), c.target.InitPID) {
				l.cgroups[pid] = c.target.Cgroup
			}
		}
	}
	return nil
}

// Adopt tells the watch of a process that the agent has put in its cgroup.
func (c *Watch) Adopt(pid int) {
	w := c.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	// Or the message of its birth, elsewhere, could be handled later.
	if w.lineage.forks != nil {
		w.lineage.forks.drain()
	}
	w.lineage.cgroups[pid] = c.target.Cgroup
}

func (w *Watcher) handleProcess(data []byte) {
	var m processMessage
	if _, err := binary.Decode(data, binary.NativeEndian, &m); err != nil {
		return
	}
	cgroups := w.lineage.cgroups
	switch m.What {
	case processFork:
		// A new thread is reported with its process's parent, so the live
		// answer comes first.
		dir := w.watchedCgroup(int(m.NewThread))
		if dir == "" {
			dir = cmp.Or(w.watchedCgroup(int(m.Process)), cgroups[int(m.Process)])
		}
		cgroups[int(m.NewThread)] = dir
	case processExec:
		// An exec is the agent's child, and is moved into its container later.
		if cgroups[int(m.Process)] == "" {
			cgroups[int(m.Process)] = w.watchedCgroup(int(m.Process))
		}
	case processDump:
		if c := w.innermost(cgroup.Of(int(m.Process))); c != nil && c.target.Dumping != nil {
			c.target.Dumping(int(m.Process))
		}
	}
}

// watchedCgroup returns the cgroup of the innermost watch that has the process
// now, or "".
func (w *Watcher) watchedCgroup(pid int) cgroup.Dir {
	if dir := cgroup.Of(pid); dir != "" {
		if c := w.innermost(dir); c != nil {
			return c.target.Cgroup
		}
	}
	return ""
}

// cgroupOf returns the cgroup that a process has or had, or "" if unknown.
func (l *lineage) cgroupOf(pid int) cgroup.Dir {
	if dir := cgroup.Of(pid); dir != "" || l.forks == nil {
		return dir
	}
	l.forks.drain()
	return l.cgroups[pid]
}
