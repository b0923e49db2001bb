package hostsync

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/csbx/csbx/pkg/protocol"
)

// RaiseKernelLimits brings the guest's sysctls up to the host's.
func RaiseKernelLimits(_ context.Context, wanted protocol.KernelLimits) (protocol.Warnings, error) {
	return raiseLimitsIn(protocol.SysctlDir, wanted), nil
}

// raiseLimitsIn lowers nothing. A value that this kernel refuses stops no container.
func raiseLimitsIn(dir string, wanted protocol.KernelLimits) (refused protocol.Warnings) {
	for name, value := range protocol.ReadKernelLimits(dir) {
		if wanted[name] <= value {
			continue
		}
		if err := os.WriteFile(filepath.Join(dir, name), strconv.AppendUint(nil, wanted[name], 10), 0); err != nil {
			refused.Lines = append(refused.Lines, fmt.Sprintf("the guest keeps %d, and not the host's %d: %v", value, wanted[name], err))
		}
	}
	return refused
}
