package checkpoint

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/settings"
)

// Host has the versions that decide whether a snapshot loads. Most others load it too,
// so they refuse no restore, and only explain one that has failed.
type Host struct {
	VMM    string `json:"vmm,omitempty"`
	Kernel string `json:"kernel"`
}

// LocalHost describes this host, with that version of the VMM.
func LocalHost(vmmVersion string) Host {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only on a bad pointer.
	return Host{VMM: vmmVersion, Kernel: unix.ByteSliceToString(name.Release[:])}
}

// Explain adds what the checkpoint needs to the failure of its VM on a host.
func (m *Manifest) Explain(failure error, here Host) error {
	name, setting := "Firecracker", ", and name its directory in firecracker_dir"
	if m.VMM == settings.QEMU {
		name, setting = "QEMU", ""
	}
	describe := func(h Host) string {
		return fmt.Sprintf("%s %s on Linux %s", name, cmp.Or(h.VMM, "of an unknown version"), h.Kernel)
	}
	var remedy string
	switch made := m.Host; {
	case made == Host{}:
		return fmt.Errorf("the checkpoint is of csbx 0.2.0, and needs the %s and the kernel that its host had then; this host has %s: %w", name, describe(here), failure)
	case made == here:
		return failure
	case made.VMM == here.VMM:
		remedy = "boot Linux " + made.Kernel
	default:
		remedy = fmt.Sprintf("install that %s%s", name, setting)
	}
	return fmt.Errorf("the checkpoint needs %s, which made it, and this host has %s; %s, or make the checkpoint again: %w", describe(m.Host), describe(here), remedy, failure)
}
