package sandbox

import (
	"context"
	"errors"

	"github.com/csbx/csbx/pkg/protocol"
)

// raiseKernelLimits gives the guest at least the limits that the host's kernel
// has now. A template or a checkpoint has those of another time, or host.
func (s *Sandbox) raiseKernelLimits(ctx context.Context) error {
	refused, err := Call(ctx, s, protocol.RaiseKernelLimits, protocol.ReadKernelLimits(protocol.SysctlDir))
	if errors.Is(err, protocol.ErrUnsupported) {
		s.Note("the guest is of an older csbx, and keeps its own kernel limits, such as vm.max_map_count")
		return nil
	}
	for _, line := range refused.Lines {
		s.Note(line)
	}
	return err
}
