package inspect

import (
	"cmp"
	"strings"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// innerID translates an id of the guest by the words of a uid_map.
func innerID(id int, idMap proc.Words) int {
	const overflowID = 65534
	for i := 0; i < len(idMap); i += 3 {
		if offset := id - idMap.Number(i+1); offset >= 0 && offset < idMap.Number(i+2) {
			return idMap.Number(i) + offset
		}
	}
	return overflowID
}

// listProcesses goes by the cgroup, since containers may share a pid namespace.
func (find Finder) listProcesses(id protocol.ContainerID, add func(protocol.GuestProcess) error) error {
	c, err := find(id)
	if err != nil {
		return err
	}
	pids, err := cgroups.GetAllPids(string(c.Cgroup()))
	if err != nil {
		return err
	}
	// A process has a pid in each namespace from the guest's down to its own.
	depth := len(proc.StatusOf(c.InitPID)["NSpid"]) - 1
	if depth < 0 {
		return protocol.ErrNotRunning
	}
	users := strings.Fields(proc.Read(c.InitPID, "uid_map"))
	for _, pid := range pids {
		status, stat := proc.StatusOf(pid), proc.StatOf(pid)
		p := protocol.GuestProcess{PID: status["NSpid"].Number(depth), State: stat.State, CPUTime: stat.CPUTime}
		if p.PID == 0 || p.State == "" {
			continue // It has ended, or is still on its way in.
		}
		const effective = 1
		p.Parent = proc.StatusOf(stat.Parent)["NSpid"].Number(depth)
		p.UID, p.ResidentBytes = innerID(status["Uid"].Number(effective), users), int64(status["VmRSS"].Number(0))<<10
		words := proc.Read(pid, "cmdline")
		p.Command = []byte(cmp.Or(strings.TrimSuffix(words[:min(len(words), protocol.MaxCommandLength)], "\x00"), "["+stat.Command+"]"))
		if err := add(p); err != nil {
			return err
		}
	}
	return nil
}
