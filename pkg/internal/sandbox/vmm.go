package sandbox

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/protocol"
)

func (s *Sandbox) origin() (origin checkpoint.Origin, err error) {
	err = json.Unmarshal(s.Origin, &origin)
	return origin, err
}

// findVMM finds the VMM by its user, which no other process has.
func (s *Sandbox) findVMM() (driver vmm.Driver, pid int, err error) {
	origin, originErr := s.origin()
	c, err := s.cgroup()
	if err := cmp.Or(originErr, err); err != nil {
		return nil, 0, err
	}
	pids, err := c.pids()
	i := slices.IndexFunc(pids, func(pid int) bool { return hostproc.RunsAs(pid, s.User+1) })
	if i < 0 {
		return nil, 0, cmp.Or(err, protocol.ErrNotRunning)
	}
	return drivers.For(origin.VMM, ""), pids[i], nil
}
