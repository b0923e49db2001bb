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
