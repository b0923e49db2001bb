package sandbox

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/copier"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// view runs an exchange on a stream, which ends with the context.
func (s *Sandbox) view(ctx context.Context, kind protocol.StreamKind, request protocol.ViewRequest, exchange func(impatient) error) error {
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	stream := impatient{conn}
	request.Container = s.ID()
	if err = errors.Join(protocol.Write(stream, protocol.Header{Kind: kind}), protocol.Write(stream, request)); err == nil {
		err = exchange(stream)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// impatient is a stream that may take any time, as long as it moves.
type impatient struct{ conn *net.UnixConn }

func (i impatient) Read(buffer []byte) (int, error) { return i.move(i.conn.Read, buffer) }
func (i impatient) Write(data []byte) (int, error)  { return i.move(i.conn.Write, data) }

func (i impatient) move(transfer func([]byte) (int, error), data []byte) (int, error) {
	_ = i.conn.SetDeadline(time.Now().Add(callPatience)) // It fails only when the next line does.
	n, err := transfer(data)
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Timeout() {
		err = protocol.ErrNoAnswer
	}
	return n, err
}

// List returns the list that the guest sends on a kind of stream.
func List[Item any](ctx context.Context, s *Sandbox, kind protocol.StreamKind) (items []Item, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, callPatience, protocol.ErrNoAnswer)
	defer cancel()
	err = s.view(ctx, kind, protocol.ViewRequest{}, func(stream impatient) (err error) {
		items, err = protocol.ReadList[Item](bufio.NewReader(stream))
		return err
	})
	return items, err
}

// CopyOut copies a file or folder of the container to the host.
func (s *Sandbox) CopyOut(ctx context.Context, source, dest string, follow bool, rules transfer.Rules) (leftOut string, err error) {
	err = s.view(ctx, protocol.StreamCopyOut, protocol.ViewRequest{Path: []byte(source), Follow: follow}, func(stream impatient) error {
		decoder, err := copier.NewDecoder(ctx, stream, s.entry.User)
		if err != nil {
			return err
		}
		defer decoder.Close()
		leftOut, err = transfer.Root{}.ReceiveFrom(decoder, dest, transfer.NameOf(source), rules)
		return err
	})
	return leftOut, err
}

// CopyIn copies a file or folder of the host to the container.
func (s *Sandbox) CopyIn(ctx context.Context, source, dest string, follow bool) (leftOut string, err error) {
	request := protocol.ViewRequest{Path: []byte(dest), Name: []byte(transfer.NameOf(source))}
	err = s.view(ctx, protocol.StreamCopyIn, request, func(stream impatient) error {
		sent := make(chan error, 1)
		go func() {
			sent <- transfer.Root{}.Send(stream, source, follow)
			_ = stream.conn.CloseWrite() // After half a file, only this tells the guest.
		}()
		// A refusal comes early, and spares sending the rest.
		lines, refusal := protocol.ReadList[string](io.LimitReader(stream, protocol.MaxMessageSize))
		leftOut = protocol.Printable(strings.Join(lines, ", "), protocol.MaxCommandLength)
		stream.conn.Close()
		err := <-sent
		if _, ofStream := errors.AsType[*net.OpError](err); ofStream {
			return cmp.Or(refusal, err)
		}
		return cmp.Or(err, refusal)
	})
	return leftOut, err
}
