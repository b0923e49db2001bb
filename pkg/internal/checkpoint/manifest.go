// Package checkpoint is a saved sandbox as stored data: its file, the terms on
// which it can be restored, and the unpacked copies that clones run from.
// docs/checkpoints.md describes the format.
package checkpoint

import (
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// Format is the version of the file, and of all in it that csbx reads: the
// manifest, the file server's table, and the devices that a VM is given. Later
// releases read every earlier one.
//
// Format 2 stores each [Term] as an identifier, and may have the part [Stdio].
const Format = 2

// Origin is what a sandbox was made as. Only its creation can tell.
type Origin struct {
	// Protocol is the version that the guest's agent speaks.
	Protocol int          `json:"protocol"`
	VMM      settings.VMM `json:"vmm"`
	Machine  vmm.Machine  `json:"machine"`
	Hostname string       `json:"hostname,omitempty"`
	Terms    Terms        `json:"terms"`
}

// Manifest describes a checkpoint.
type Manifest struct {
	// Container and Created are those of the moment of saving.
	Container string    `json:"container"`
	Created   time.Time `json:"created"`
	Origin
	CPU CPU `json:"cpu"`

	// Size includes AddedMiB. See the saved state's VM.
	Size       bundle.Size `json:"size"`
	AddedMiB   int64       `json:"addedMiB,omitempty"`
	OfferedMiB int64       `json:"offeredMiB,omitempty"`

	// These bound every clone. Egress is nil for no list, and WallClock zero for no limit.
	Profile       string               `json:"profile,omitempty"`
	ProfileOrigin []string             `json:"profileOrigin,omitempty"`
	Resources     specs.LinuxResources `json:"resources"`
	Egress        *[]string            `json:"egress,omitempty"`
	WallClock     time.Duration        `json:"wallClock,omitempty"`

	Sections map[Part]Section `json:"sections"`
}

// Part names a file that a checkpoint holds, and that file when it is unpacked.
type Part string

// The parts. Only a VM that has a disk has that one, and Stdio is left out when
// no bytes were on their way.
const (
	State  Part = vmm.StateFile
	Memory Part = vmm.MemoryFile
	Disk   Part = vmm.DiskFile
	Files  Part = "files"
	Stdio  Part = "stdio"
)

var parts = []Part{State, Memory, Disk, Files, Stdio}
