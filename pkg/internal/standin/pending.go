package standin

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// ErrEnded is for a stand-in that ended while its guest process was being started.
var ErrEnded = errors.New("the process's stand-in on the host has ended")

// Pending is a stand-in whose guest process is still being started. It ends by
// itself if its creator dies before [Pending.Commit], since nothing else would
// ever start that process or end the wait for it.
type Pending struct {
	Cmd *exec.Cmd
	// ours and theirs are the ends of a socket, on which each sees the other die.
	ours, theirs *os.File
}

func newPending() (*Pending, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return &Pending{ours: os.NewFile(uintptr(pair[0]), "stand-in"), theirs: os.NewFile(uintptr(pair[1]), "creator")}, nil
}

// Watch returns a context that ends with [ErrEnded] when the started stand-in
// does. Before it is committed, only a failure ends one.
func (p *Pending) Watch(ctx context.Context) (context.Context, context.CancelFunc) {
	p.theirs.Close()
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		_, _ = p.ours.Read(make([]byte, 1)) // It sends nothing, and Close ends this too.
		cancel(ErrEnded)
	}()
	return ctx, func() { cancel(nil) }
}

// Commit says that the guest process has started.
func (p *Pending) Commit() {
	_, _ = p.ours.Write([]byte{0}) // The status of a stand-in that is gone tells why.
}

// Close ends a stand-in that was not committed, and the process of one that has
// [Config.EndsWithCaller]. A nil one is closed already.
func (p *Pending) Close() {
	if p != nil {
		p.ours.Close()
		p.theirs.Close()
	}
}

// followCreator is the stand-in's side of [Pending].
func (s *StandIn) followCreator(creator io.Reader, committed chan<- struct{}) {
	if _, err := creator.Read(make([]byte, 1)); err != nil {
		os.Exit(StatusLost) // The guest kills a process whose stand-in is gone.
	}
	close(committed)
	if s.config.EndsWithCaller {
		_, _ = io.Copy(io.Discard, creator) // A failure is an end too.
		<-s.connected
		s.send(protocol.Command{Signal: int(unix.SIGKILL)})
	}
}
