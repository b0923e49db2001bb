package sandbox

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"sync"

	"github.com/csbx/csbx/pkg/internal/copier"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// CopyChanges starts to copy the changes that a created container goes on to make in
// source. Once the guest has agreed, it calls open for the directory to write to. The
// container does not stop until the copy is done. Then wait names the files left out.
func (m *Member) CopyChanges(ctx context.Context, source string, open func() (*os.File, transfer.Rules, error)) (wait func() (transfer.LeftOut, error), err error) {
	var changes *net.UnixConn
	err = m.with(func(s *Sandbox) error {
		changes, err = openStream(ctx, s, protocol.Header{Kind: protocol.StreamKeep}, protocol.KeepRequest{Container: m.id(), Folder: source})
		return err
	})
	if err != nil {
		return nil, err
	}
	dir, rules, err := open()
	if err != nil {
		return nil, errors.Join(err, changes.Close())
	}
	user := m.entry.User
	wait = sync.OnceValues(func() (transfer.LeftOut, error) {
		defer changes.Close()
		defer dir.Close()
		// The decoder starts when there is work, with rights for the directory as it is then.
		stream := bufio.NewReader(changes)
		_, _ = stream.Peek(1) // The decoder tells of a stream that has ended.
		decoder, err := copier.NewDecoder(context.Background(), stream, user)
		if err != nil {
			return transfer.LeftOut{}, err
		}
		defer decoder.Close()
		return decoder.Rest(dir, transfer.Job{Rules: rules})
	})
	go func() { _, _ = wait() }()
	return wait, nil
}
