package transfer

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/csbx/csbx/pkg/protocol"
)

// Decoder reads a stream in steps, each of which is given only the file that it
// writes. So the host can leave them to processes that reach nothing else.
type Decoder interface {
	// First returns the first change.
	First() (protocol.Change, error)
	// Content writes the bytes of that change to an empty file.
	Content(file *os.File, size int64) error
	// Rest writes all further changes to a folder, and returns what was left out.
	// With a nil folder there must be none.
	Rest(folder *os.File, job Job) (LeftOut, error)
	// Guard sees to it that draft is removed from dir if the caller dies before release.
	Guard(dir *os.File, draft string) (release func(), err error)
}

// Job is what a [Decoder] is told of a folder that it fills.
type Job struct {
	// Name is the folder's, for messages.
	Name  string
	Rules Rules
	// Used is how much of the limit is spent.
	Used int64
}

// Stream is the [Decoder] that works in the calling process. It reads no byte
// beyond a step.
type Stream struct {
	io.Reader
	// Descriptors is /proc/self/fd, or nil. With it, a file has no name until it is whole.
	Descriptors *os.File
}

// First implements [Decoder].
func (s Stream) First() (protocol.Change, error) { return next(s.Reader) }

// Content implements [Decoder].
func (s Stream) Content(file *os.File, size int64) error {
	// The wrapper keeps Go from trying splice and its like.
	return copyContent(struct{ io.Writer }{file}, s.Reader, size)
}

func copyContent(to io.Writer, from io.Reader, size int64) error {
	_, err := io.CopyN(to, from, size)
	if errors.Is(err, io.EOF) {
		return errCutShort
	}
	return err
}

// Rest implements [Decoder].
func (s Stream) Rest(folder *os.File, job Job) (LeftOut, error) {
	if folder == nil {
		change, err := next(s.Reader)
		if err == nil && change.End == nil {
			err = fmt.Errorf("%s: %w", shown(job.Name+"/"+string(change.Path)), errNoFolder)
		}
		return LeftOut{}, err
	}
	r := NewReceiver(folder, job.Rules)
	r.name, r.used, r.descriptors = job.Name, job.Used, s.Descriptors
	err := r.Receive(s.Reader)
	return r.LeftOut(), err
}

// Guard implements [Decoder]. It does nothing, since it would die with its caller.
func (Stream) Guard(*os.File, string) (release func(), err error) { return func() {}, nil }
