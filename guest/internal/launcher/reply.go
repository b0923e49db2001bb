package launcher

import "encoding/binary"

// What /.csbx/run finds beside it.
const (
	// Socket leads to the agent. It keeps the bounds of messages.
	Socket = "/.csbx/run.socket"
	// NoWaiter exists if the profile's filter would kill a waiter.
	NoWaiter = "/.csbx/run.no-waiter"
	// Scratch holds the folders that --scratch asks for.
	Scratch = "/.csbx/scratch"
)

// A request is a name and a value for each option, and then the program's name,
// each ending in a NUL. The process that sends it becomes the run's first.
const (
	MaxRequest    = 1024
	ScratchOption = "scratch"
)

// Reply starts each message of the agent's. A text that ends in a NUL follows it,
// and then a report.
//
// /.csbx/run connects, and forks. The child binds itself, sends the request, and becomes
// the program if that is granted. The parent is the waiter: it passes on signals
// and limited output, and exits when the run is concluded. Each of its messages
// is a uint32: the size of some output that it has read, or zero after the last.
type Reply struct {
	Kind              ReplyKind
	Value, TextLength int32
}

// ReplyKind says what a [Reply] is.
type ReplyKind int32

// The kinds of reply.
const (
	// Refused has the reason as its text.
	Refused ReplyKind = iota + 1
	// Granted has the scratch directory as its text, if one was asked for. It is sent
	// twice, for the child and for the waiter.
	Granted
	// Allowed has as its value how much of the output to pass on.
	Allowed
	// Ended asks the waiter to pass on the last of the limited output.
	Ended
	// Concluded has the status as its value, the line for stderr as its text, and the report.
	Concluded
)

// Message returns a reply as the launcher reads it.
func Message(kind ReplyKind, value int, text, report string) []byte {
	header, _ := binary.Append(nil, binary.NativeEndian, Reply{kind, int32(value), int32(len(text) + 1)}) // It has a fixed size.
	return append(header, text+"\x00"+report...)
}
