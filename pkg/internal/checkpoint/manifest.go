// Package checkpoint is a saved sandbox as stored data: its file, the terms on
// which it can be restored, and the unpacked copies that clones run from.
// docs/internals/snapshots.md describes the format.
package checkpoint

import (
	"encoding/json"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// Format is the version of the file, and of all in it that csbx reads: the
// manifest, the file server's table, and the devices that a VM is given. Later
// releases read every earlier one.
//
// Format 2 stores each [Term] as an identifier, names the size of its blocks, and may
// have [Section.More] and the parts [Stdio] and [Written].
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
	// Host is zero in format 1.
	Host Host `json:"host,omitzero"`
	// Root is the one to which the container wrote the files in [Written].
	Root RootID `json:"root,omitzero"`
	// Recipe, for a sandbox of `do`, is what makes its bundle again.
	Recipe json.RawMessage `json:"recipe,omitempty"`

	Size bundle.Size `json:"size"`

	// These bound every clone. Egress is nil for no list, and WallClock zero for no limit.
	Profile       string               `json:"profile,omitempty"`
	ProfileOrigin []string             `json:"profileOrigin,omitempty"`
	Resources     specs.LinuxResources `json:"resources"`
	Egress        *[]string            `json:"egress,omitempty"`
	Accept        egress.Clients       `json:"accept,omitzero"`
	WallClock     time.Duration        `json:"wallClock,omitempty"`

	Sections map[Part]Section `json:"sections"`
}

// RecipeFile holds [Manifest.Recipe], in a bundle of `do` and in its container's state directory.
const RecipeFile = "recipe.json"

// Part names a file that a checkpoint holds, and that file when it is unpacked.
type Part string

// The parts. Only a VM that has a disk has that one, and Stdio and Written are left
// out when they are empty.
const (
	State   Part = vmm.StateFile
	Memory  Part = vmm.MemoryFile
	Disk    Part = vmm.DiskFile
	Files   Part = "files"
	Stdio   Part = "stdio"
	Written Part = "written"
)

var parts = []Part{State, Memory, Disk, Files, Stdio, Written}
