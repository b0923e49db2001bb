package sandbox

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// OpenChanges returns the stream on which a created container's changes to a
// folder will come. The container does not stop until that is closed.
func (s *Sandbox) OpenChanges(ctx context.Context, folder string) (net.Conn, error) {
	if err := s.Require(protocol.FeatureKeep); err != nil {
		return nil, err
	}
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
