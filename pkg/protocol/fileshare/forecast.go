package fileshare

import "github.com/csbx/csbx/pkg/protocol/fileshare/fuse"

// Forecast is the payload of [KindForecast]. It lets the relay answer what the guest's kernel
// is about to ask of a node, for the thread whose reply follows it.
//
// It holds until the relay passes on a request for the node, or the node is closed. A notification
// ends all of an export's forecasts, and so does one for node 0.
type Forecast struct {
	Node   uint64
	Thread uint32
	Allows Answers
	Attr   fuse.AttrOut
}

// Answers is a set of those that the relay may give.
type Answers uint32

const (
	// AnswerAttr is to one GETATTR. The kernel asks that after each change of a directory's names, or a file's data.
	AnswerAttr Answers = 1 << iota
	// AnswerNoCapabilities is to the GETXATTR that precedes a write or a chown. It is for any
	// thread, since Node.js makes a file on one and writes it on another.
	AnswerNoCapabilities
	// AnswerNoXattrs is to any GETXATTR or LISTXATTR.
	AnswerNoXattrs
	// AnswerTimes is to a SETATTR for which [fuse.SetattrIn.OnlyTimes] holds. The server still
	// carries it out, and replies only if that fails. The file's next close waits for that.
	AnswerTimes
)
