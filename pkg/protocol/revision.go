package protocol

import "fmt"

// Revision counts the additions to this [Version] of the protocol. A running
// sandbox keeps its agent through an upgrade, and a checkpoint contains one, so
// the agent says its revision in the handshake. Zero stands for an earlier version.
type Revision int

// The revisions.
const (
	// FirstRevision is that of csbx 0.2.0, whose handshake has no number.
	FirstRevision Revision = 1 + iota
	// CurrentRevision is this build's.
	CurrentRevision
)

// Require returns an [ErrUnsupported] if what came with a later revision.
func (r Revision) Require(since Revision, what string) error {
	if r < since {
		return errLacks(what)
	}
	return nil
}

func errLacks(what string) error {
	return fmt.Errorf("%w and lacks %s; restart the container, or its pod", ErrUnsupported, what)
}
