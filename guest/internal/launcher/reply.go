package launcher

// What /.csbx/run finds beside it.
const (
	// Socket leads to the agent. It keeps the bounds of messages.
	Socket = "/.csbx/run.socket"
	// NoWaiter exists if the profile's filter would kill a waiter.
	NoWaiter = "/.csbx/run.no-waiter"
	// Scratch holds the folders that --scratch asks for.
	Scratch = "/.csbx/scratch"
)

// A request is the program's name, and then a name and a value for each option,
// with a NUL between them. The process that sends it becomes the run's first.
const (
	MaxRequest    = 1024
	ScratchOption = "scratch"
)

// Reply starts each message of the agent's. A text and a report follow it.
//
// /.csbx/run connects, and forks. The child sends the request, and becomes the
// program if that is granted. The parent is the waiter: it passes on signals
// and limited output, and exits when the run is concluded.
type Reply struct {
	Kind ReplyKind
	// Status is that of a concluded run.
	Status int32
	// Output is the limit of a granted run, or zero.
	Output     int64
	TextLength int64
}

// ReplyKind says what a [Reply] is.
type ReplyKind int32

// The kinds of reply.
const (
	// Refused has the reason as its text.
	Refused ReplyKind = iota + 1
	// Granted has the scratch folder as its text, if one was asked for.
	Granted
	// Ended asks the waiter to pass on the last of the limited output.
	Ended
	// Concluded has the line for stderr as its text, and the report.
	Concluded
)

// The waiter's messages, of one byte each.
const (
	// Overflowed says that the program wrote more than its limit.
	Overflowed byte = iota + 1
	// Drained answers Ended.
	Drained
)
