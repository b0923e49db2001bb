package fileserver

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const maxControlMessage = 64 << 10

// request is a message on the control socket. One field is set.
type request struct {
	// Add comes with the descriptor of a mount tree.
	Add     *passthrough.Export `json:",omitempty"`
	Seal    fileshare.ExportID  `json:",omitempty"`
	Release string              `json:",omitempty"`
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
				req, tree, err := receive[request](conn)
				if err != nil || send(conn, answer(server, req, tree), -1) != nil {
					return
				}
			}
		}()
	}
}

func answer(server *passthrough.Server, req request, tree int) (resp response) {
	var err error
	switch {
	case req.Add != nil:
		resp.Mount, resp.Shared, err = server.Add(*req.Add, tree)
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

// send writes a length and JSON, with fd unless that is negative.
func send[T request | response](conn *net.UnixConn, message T, fd int) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	var rights []byte
	if fd >= 0 {
		rights = unix.UnixRights(fd)
	}
	b := append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)
	n, _, err := conn.WriteMsgUnix(b, rights, nil)
	if err == nil && n < len(b) {
		_, err = conn.Write(b[n:])
	}
	return err
}

func receive[T request | response](conn *net.UnixConn) (message T, fd int, err error) {
	header, oob := make([]byte, 4), make([]byte, unix.CmsgLen(4))
	n, oobn, _, _, err := conn.ReadMsgUnix(header, oob)
	if err != nil {
		return message, -1, err
	}
	fd = receivedFD(oob[:oobn])
	defer func() {
		if err != nil && fd >= 0 {
			_ = unix.Close(fd)
		}
	}()
	if _, err := io.ReadFull(conn, header[n:]); err != nil {
		return message, fd, err
	}
	size := binary.LittleEndian.Uint32(header)
	if size > maxControlMessage {
		return message, fd, errors.New("oversized control message")
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(conn, body); err != nil {
		return message, fd, err
	}
	err = json.Unmarshal(body, &message)
	return message, fd, err
}

// receivedFD returns the descriptor in an SCM_RIGHTS message, or -1.
func receivedFD(oob []byte) int {
	if len(oob) < unix.CmsgLen(4) {
		return -1
	}
	return int(binary.NativeEndian.Uint32(oob[unix.CmsgLen(0):]))
}
