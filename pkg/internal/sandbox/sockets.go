package sandbox

import (
	"context"

	"github.com/csbx/csbx/pkg/internal/hostsocket"
	"github.com/csbx/csbx/pkg/protocol"
)

// forwardSocket starts the helper for a socket that the guest has made.
func (p *Pending) forwardSocket(ctx context.Context, index int, path string) error {
	mount, err := hostsocket.Open(path)
	if err != nil {
		return err
	}
	defer mount.Close()
	conn, err := openStream(ctx, p.sandbox, protocol.Header{Kind: protocol.StreamSocket, Process: p.entry.ProcessID}, index)
	if err != nil {
		return err
	}
	defer conn.Close()
	options := p.helperOptions(nil, func(pid int) error { return p.joinCgroup(ctx, p.sandbox, pid) })
	if options.Log, err = p.openLog(); err != nil {
		return err
	}
	defer options.Log.Close()
	return hostsocket.Start(options, hostsocket.Config{Path: path, User: p.entry.User, LogJSON: p.log.json}, mount, conn)
}
