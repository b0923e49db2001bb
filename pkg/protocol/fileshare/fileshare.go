// Package fileshare defines the stream between the host's file server and the
// guest's relay: FUSE messages, each in a frame that names its export.
package fileshare

// ExportID names one exported folder or file. A server never reuses one.
type ExportID uint32

// Mount is what the guest needs to mount an export.
type Mount struct {
	ID ExportID `json:"id"`
	// Type holds the S_IFMT bits of the export's root.
	Type uint32 `json:"type"`
	// ReadOnly lets the guest refuse writes without asking. The host enforces
	// it whatever the guest does.
	ReadOnly bool `json:"readOnly,omitempty"`
}

// TopName is the one name in the root of an export's FUSE mount. It leads to the
// exported folder or file.
const TopName = "top"

// Submount is a mount below the top of an export, and an export of its own.
type Submount struct {
	Mount
	// Path leads from the top to the mount point.
	Path string `json:"path"`
	// NoExec and NoSetuid are restrictions of the host's mount.
	NoExec   bool `json:"noExec,omitempty"`
	NoSetuid bool `json:"noSetuid,omitempty"`
}
