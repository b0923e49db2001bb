// Package fileshare defines the stream between the host's file server and the
// guest's relay: FUSE messages, each in a frame that names its export.
package fileshare

// ExportID names one shared directory or file, and the FUSE mount that was made
// for it. A server never reuses one.
type ExportID uint32

// Mount is what the guest needs to reach a shared directory or file.
type Mount struct {
	ID ExportID `json:"id"`
	// Export is the FUSE mount that holds it, along with others of its file system.
	Export ExportID `json:"export,omitempty"`
	// Source leads to it from the root of that mount.
	Source string `json:"source,omitempty"`
	// Type holds its S_IFMT bits.
	Type uint32 `json:"type"`
	// ReadOnly is for the guest to enforce. So does the host, unless another mount of
	// the sandbox may write the same files.
	ReadOnly bool `json:"readOnly,omitempty"`
	// Overlaid says that all of the FUSE mount is read-only, and lies under overlays.
	Overlaid bool `json:"overlaid,omitempty"`
}

// Submount is a mount below a shared directory.
type Submount struct {
	Mount
	// Path leads from the top to the mount point.
	Path string `json:"path"`
	// NoExec and NoSetuid are restrictions of the host's mount.
	NoExec   bool `json:"noExec,omitempty"`
	NoSetuid bool `json:"noSetuid,omitempty"`
}
