// Package drivers is the one place that knows which VMMs there are.
package drivers

import (
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/internal/vmm/qemu"
)

// For returns the driver of a VMM, and does not look at the host. firecrackerDir
// matters only for [vmm.Driver.Program] and for starting VMs.
func For(name settings.VMM, firecrackerDir string) vmm.Driver {
	if name == settings.QEMU {
		return qemu.Driver{}
	}
	return firecracker.Driver{Dir: firecrackerDir}
}
