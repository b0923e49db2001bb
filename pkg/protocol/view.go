package protocol

import (
	"errors"
	"io"
	"time"
)

// The streams that show a container as its own processes see it. Each begins
// with a [ViewRequest].
const (
	// StreamProcesses carries a list of [GuestProcess] back.
	StreamProcesses StreamKind = "processes"
	// StreamDiff carries a list of [Difference] back.
	StreamDiff StreamKind = "diff"
	// StreamCopyOut carries a [Change] back for the file at Path, whose own path is
	// ".", and for each below it.
	StreamCopyOut StreamKind = "copy-out"
	// StreamCopyIn carries such changes to the guest, and a list of what was left out back.
	StreamCopyIn StreamKind = "copy-in"
)

// ViewRequest names a container, and for a copy a file in it.
type ViewRequest struct {
	Container ContainerID `json:"container"`
	Path      []byte      `json:"path,omitempty"`
	// Name is what a copy is called if Path is a folder to put it in.
	Name []byte `json:"name,omitempty"`
	// Follow asks for what Path leads to, if it is a link.
	Follow bool `json:"follow,omitempty"`
}

// GuestProcess is a process, with the ids that it has in its container.
type GuestProcess struct {
	PID int `json:"pid"`
	// Parent is 0 for one outside of the container.
	Parent int `json:"ppid"`
	UID    int `json:"uid"`
	// State is the kernel's letter, such as R or S.
	State         string        `json:"state"`
	CPUTime       time.Duration `json:"cpuTime"`
	ResidentBytes int64         `json:"rss"`
	// Command is the start of the command line, with a NUL between arguments.
	Command []byte `json:"command"`
}

// MaxCommandLength bounds GuestProcess.Command.
const MaxCommandLength = 4096

// DifferenceKind is a letter of `docker diff`.
type DifferenceKind string

// The kinds of difference.
const (
	Added   DifferenceKind = "A"
	Changed DifferenceKind = "C"
	Deleted DifferenceKind = "D"
)

// Difference is a path at which an overlay differs from what lies under it.
type Difference struct {
	Kind DifferenceKind `json:"kind"`
	Path []byte         `json:"path"`
}

// listed is a message of a list: an item, or the end.
type listed[Item any] struct {
	Item Item   `json:"item,omitzero"`
	End  *Error `json:"end,omitempty"`
}

// WriteList sends the items that produce adds, and then its failure or none.
func WriteList[Item any](w io.Writer, produce func(add func(Item) error) error) error {
	err := produce(func(item Item) error { return Write(w, listed[Item]{Item: item}) })
	return Write(w, listed[Item]{End: Answer(err)})
}

// MaxListSize bounds all the messages of a list together, in bytes.
const MaxListSize = 64 << 20

// ReadList receives a whole list, or fails.
func ReadList[Item any](r io.Reader) (items []Item, err error) {
	// An item takes memory however short its message is.
	const maxItems = 1 << 20
	bounded := &io.LimitedReader{R: r, N: MaxListSize}
	for {
		message, err := Read[listed[Item]](bounded)
		switch {
		case err == nil && message.End != nil:
			return items, message.End.Failure()
		case bounded.N == 0 || len(items) == maxItems:
			return nil, errors.New("the guest's list is over the limit of 64 MiB or a million entries")
		case errors.Is(err, io.EOF):
			return nil, errors.New("the sandbox ended before it had answered")
		case err != nil:
			return nil, err
		}
		items = append(items, message.Item)
	}
}

// Answer returns what crosses of err, which is empty for none.
func Answer(err error) *Error {
	if err == nil {
		return &Error{}
	}
	return new(ErrorOf(err))
}

// Failure undoes [Answer], and makes the message safe to print.
func (e Error) Failure() error {
	if e.Message == "" {
		return nil
	}
	return Error{Code: e.Code, Message: Printable(e.Message, MaxWarningLength)}
}
