package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/pkg/protocol"
)

// clockTick is the unit of the times in /proc/PID/stat.
const clockTick = 10 * time.Millisecond

// procStatus holds the words of each line of /proc/PID/status.
type procStatus map[string][]string

// readProc returns the start of a process's file, or nothing if it has ended.
func readProc(pid int, name string, limit int64) []byte {
	file, err := os.Open(fmt.Sprintf("/proc/%d/%s", pid, name))
	if err != nil {
		return nil
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, limit))
	return content
}

func statusOf(pid int) procStatus {
	status := procStatus{}
	// The list of groups, which comes before the pids, can be that long.
	for line := range strings.Lines(string(readProc(pid, "status", 1<<20))) {
		key, value, _ := strings.Cut(line, ":")
		status[key] = strings.Fields(value)
	}
	return status
}

// numberAt is zero where there is none.
func numberAt(words []string, index int) int {
	if index >= len(words) {
		return 0
	}
	number, _ := strconv.Atoi(words[index])
	return number
}

// innerID translates an id of the guest by the words of a uid_map.
func innerID(id int, idMap []string) int {
	const overflowID = 65534
	for i := 0; i < len(idMap); i += 3 {
		if offset := id - numberAt(idMap, i+1); offset >= 0 && offset < numberAt(idMap, i+2) {
			return numberAt(idMap, i) + offset
		}
	}
	return overflowID
}

// listProcesses goes by the cgroup, since containers may share a pid namespace.
func (s *sandbox) listProcesses(id protocol.ContainerID, add func(protocol.GuestProcess) error) error {
	c, err := s.find(id)
	if err != nil {
		return err
	}
	pids, err := cgroups.GetAllPids(c.oci.Cgroup())
	if err != nil {
		return err
	}
	// A process has a pid in each namespace from the guest's down to its own.
	depth := len(statusOf(c.init.PID)["NSpid"]) - 1
	if depth < 0 {
		return protocol.ErrNotRunning
	}
	users := strings.Fields(string(readProc(c.init.PID, "uid_map", 1<<16)))
	for _, pid := range pids {
		status, stat := statusOf(pid), readProc(pid, "stat", 4096)
		// The name is in brackets, and may hold any byte.
		start, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
		fields := strings.Fields(string(stat[end+1:]))
		p := protocol.GuestProcess{PID: numberAt(status["NSpid"], depth)}
		if p.PID == 0 || len(fields) == 0 {
			continue // It has ended, or is still on its way in.
		}
		const state, parent, userTime, systemTime, effective = 0, 1, 11, 12, 1
		p.State, p.Parent = fields[state], numberAt(statusOf(numberAt(fields, parent))["NSpid"], depth)
		p.CPUTime = clockTick * time.Duration(numberAt(fields, userTime)+numberAt(fields, systemTime))
		p.UID, p.ResidentBytes = innerID(numberAt(status["Uid"], effective), users), int64(numberAt(status["VmRSS"], 0))<<10
		if p.Command = bytes.TrimSuffix(readProc(pid, "cmdline", protocol.MaxCommandLength), []byte{0}); len(p.Command) == 0 {
			p.Command = fmt.Appendf(nil, "[%s]", stat[start+1:end])
		}
		if err := add(p); err != nil {
			return err
		}
	}
	return nil
}
