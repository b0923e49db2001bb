package protocol

import (
	"io/fs"
	"time"
)

// StreamKeep carries a [KeepRequest] to the guest, which answers with an
// [Error], empty for none. When the container has ended, each [Change] follows.
// The container's exit waits until the host closes the stream.
const StreamKeep StreamKind = "keep"

// KeepRequest asks for what a created container will make or change in a
// folder under its overlay.
type KeepRequest struct {
	Container ContainerID `json:"container"`
	Folder    string      `json:"folder"`
}

// Change is a file that was made or changed. It comes after its folder's.
type Change struct {
	// Path starts at the request's folder. It and Target need not be UTF-8.
	Path    []byte      `json:"path,omitempty"`
	Mode    fs.FileMode `json:"mode,omitempty"`
	ModTime time.Time   `json:"modTime,omitzero"`
	// Size counts the bytes of a regular file, which follow this message.
	Size int64 `json:"size,omitempty"`
	// Target is that of a symbolic link.
	Target []byte `json:"target,omitempty"`
	// End, in place of all the above, says that no more follows, and why if
	// that is a failure. A stream without it was cut short.
	End *Error `json:"end,omitempty"`
}
