package sandbox

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/internal/copier"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// OpenChanges returns the stream on which a created container's changes to a
// folder will come. The container does not stop until that is closed.
func (s *Sandbox) OpenChanges(ctx context.Context, folder string) (net.Conn, error) {
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return nil, err
	}
	if err := ask(conn, protocol.Header{Kind: protocol.StreamKeep}, protocol.KeepRequest{Container: s.ID(), Folder: folder}); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// ReceiveChanges starts to write those of [Sandbox.OpenChanges] to a folder, and
// takes over both. Then wait names the files that were left out.
func (s *Sandbox) ReceiveChanges(changes net.Conn, folder *os.File, rules transfer.Rules) (wait func() (leftOut string, err error)) {
	user := s.entry.User
	wait = sync.OnceValues(func() (string, error) {
		defer changes.Close()
		defer folder.Close()
		// The decoder starts when there is work, with rights for the folder as it is then.
		stream := bufio.NewReader(changes)
		_, _ = stream.Peek(1) // The decoder tells of a stream that has ended.
		decoder, err := copier.NewDecoder(context.Background(), stream, user)
		if err != nil {
			return "", err
		}
		defer decoder.Close()
		return decoder.Rest(folder, transfer.Job{Rules: rules})
	})
	go func() { _, _ = wait() }()
	return wait
}

// ask begins a stream whose request the guest answers with a [protocol.Error].
func ask[Request any](conn net.Conn, header protocol.Header, request Request) error {
	err := errors.Join(
		conn.SetDeadline(time.Now().Add(callPatience)),
		protocol.Write(conn, header), protocol.Write(conn, request),
	)
	if err != nil {
		return err
	}
	answer, err := protocol.Read[protocol.Error](conn)
	if err != nil {
		return err
	}
	if err := answer.Failure(); err != nil {
		return err
	}
	return conn.SetDeadline(time.Time{})
}
