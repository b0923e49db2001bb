package fileserver

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// maxControlMessage has room for the paths of all mounts.
const maxControlMessage = 2 * passthrough.MaxExports * unix.PathMax

// request is a message on the control socket. One field is set.
type request struct {
	// Add comes with Tree and its descriptor. A writable directory also comes with
	// the mountinfo file of the namespace that it is from.
	Add  *passthrough.Export `json:",omitempty"`
	Tree passthrough.Tree    `json:",omitzero"`
	// Count names a layer, and comes with its upper directory.
	Count   fileshare.ExportID `json:",omitempty"`
	Seal    fileshare.ExportID `json:",omitempty"`
	Release string             `json:",omitempty"`
	// Save names an owner, and comes with a file for its table. Expect comes with
	// such a file too.
	Save     string   `json:",omitempty"`
	Expect   bool     `json:",omitempty"`
	Restore  *restore `json:",omitempty"`
	Conclude bool     `json:",omitempty"`
}

type restore struct {
	MountPoints []string
}

type response struct {
	Error string `json:",omitempty"`
	Mount fileshare.Mount
	// Shared says that an earlier tree serves the export, not the one just sent.
	Shared bool `json:",omitempty"`
}

func serveControl(listener *net.UnixListener, server *passthrough.Server) error {
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			return fmt.Errorf("accept on the control socket: %w", err)
		}
		go func() {
			defer conn.Close()
			for {
				req, fds, err := helper.Receive[request](conn, maxControlMessage)
				if err != nil || helper.Send(conn, answer(server, req, fds)) != nil {
					return
				}
			}
		}()
	}
}

func answer(server *passthrough.Server, req request, fds []int) (resp response) {
	var err error
	switch {
	case (req.Add != nil || req.Count != 0 || req.Save != "" || req.Expect) && len(fds) == 0:
		err = errors.New("the file server has no descriptor left")
	case req.Save != "":
		table := os.NewFile(uintptr(fds[0]), "table")
		err = errors.Join(server.Save(req.Save, table), table.Close())
	case req.Expect:
		table := os.NewFile(uintptr(fds[0]), "table")
		err = errors.Join(server.Expect(table), table.Close())
	case req.Restore != nil:
		err = server.Restore(req.Restore.MountPoints)
	case req.Conclude:
		err = server.Conclude()
	case req.Add != nil:
		if len(fds) > 1 {
			server.FollowMounts(fds[1])
		}
		resp.Mount, resp.Shared, err = server.Add(*req.Add, req.Tree, fds[0])
	case req.Count != 0:
		err = server.CountLayer(req.Count, fds[0])
	case req.Seal != 0:
		err = server.Seal(req.Seal)
	default:
		server.Release(req.Release)
	}
	if err != nil {
		resp.Error = err.Error()
	}
	return resp
}
