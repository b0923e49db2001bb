package sandbox

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/copier"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// view runs an exchange on a stream, which ends with the context.
func (m *Member) view(ctx context.Context, kind protocol.StreamKind, request protocol.ViewRequest, exchange func(impatient) error) error {
	request.Container = m.id()
	err := m.with(func(s *Sandbox) error {
		return s.withMonitor(ctx, func(conn *net.UnixConn) error {
			stream := impatient{conn}
			if err := errors.Join(protocol.Write(stream, protocol.Header{Kind: kind}), protocol.Write(stream, request)); err != nil {
				return err
			}
			return exchange(stream)
		})
	})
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

// Processes lists the container's processes in the guest.
func (m *Member) Processes(ctx context.Context) ([]protocol.GuestProcess, error) {
	return list[protocol.GuestProcess](ctx, m, protocol.StreamProcesses)
}

// Differences lists the changes in the container's overlay.
func (m *Member) Differences(ctx context.Context) ([]protocol.Difference, error) {
	return list[protocol.Difference](ctx, m, protocol.StreamDiff)
}

func list[Item any](ctx context.Context, m *Member, kind protocol.StreamKind) (items []Item, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, callPatience, protocol.ErrNoAnswer)
	defer cancel()
	err = m.view(ctx, kind, protocol.ViewRequest{}, func(stream impatient) (err error) {
		items, err = protocol.ReadList[Item](bufio.NewReader(stream))
		return err
	})
	return items, err
}

// CopyOut copies a file or directory of the container to the host.
func (m *Member) CopyOut(ctx context.Context, source, dest string, follow bool, rules transfer.Rules) (leftOut string, err error) {
	err = m.view(ctx, protocol.StreamCopyOut, protocol.ViewRequest{Path: []byte(source), Follow: follow}, func(stream impatient) error {
		decoder, err := copier.NewDecoder(ctx, stream, m.entry.User)
		if err != nil {
			return err
		}
		defer decoder.Close()
		leftOut, err = transfer.Root{}.ReceiveFrom(decoder, dest, transfer.NameOf(source), rules)
		return err
	})
	return leftOut, err
}

// ReadFile returns what a small file of the container holds.
func (m *Member) ReadFile(ctx context.Context, path string, limit int64) (content []byte, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, callPatience, protocol.ErrNoAnswer)
	defer cancel()
	err = m.view(ctx, protocol.StreamCopyOut, protocol.ViewRequest{Path: []byte(path), Follow: true}, func(stream impatient) error {
		file, err := transfer.Stream{Reader: stream}.First()
		if err != nil {
			return err
		}
		if !file.Mode.IsRegular() || file.Size < 0 || file.Size > limit {
			return fmt.Errorf("%s is not a regular file of at most %d bytes", path, limit)
		}
		content = make([]byte, file.Size)
		_, err = io.ReadFull(stream, content)
		return err
	})
	if err != nil {
		return nil, err
	}
	return content, nil
}

// CopyIn copies a file or directory of the host to the container.
func (m *Member) CopyIn(ctx context.Context, source, dest string, follow bool) (leftOut string, err error) {
	request := protocol.ViewRequest{Path: []byte(dest), Name: []byte(transfer.NameOf(source))}
	err = m.view(ctx, protocol.StreamCopyIn, request, func(stream impatient) error {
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
