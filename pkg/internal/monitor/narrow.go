package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

// Narrow has the monitor with this pid put a narrower egress list in force. conn
// is a connection to its socket.
func Narrow(conn *net.UnixConn, pid int, allow []string) error {
	var refusals *os.File
	err := network.Enter(fmt.Sprintf("/proc/%d/ns/net", pid), func() (err error) {
		refusals, err = network.RefusalSocket()
		return err
	})
	if err != nil {
		return err
	}
	defer refusals.Close()
	if err := protocol.Write(conn, protocol.Header{Kind: streamNarrow}); err != nil {
		return err
	}
	if err := helper.SendFiles(conn, refusals); err != nil {
		return err
	}
	// A full list is too long for a message of the protocol.
	if err := json.NewEncoder(conn).Encode(allow); err != nil {
		return err
	}
	return awaitResult(conn)
}

// narrow is the monitor's side of [Narrow].
func (m *monitor) narrow(conn *net.UnixConn) error {
	files, err := helper.ReceiveFiles(conn)
	if err != nil {
		return err
	}
	if len(files) != 1 {
		return errors.New("the monitor did not get a socket for refusals")
	}
	refusals := files[0]
	var allow []string
	if err := json.NewDecoder(conn).Decode(&allow); err != nil {
		return errors.Join(err, refusals.Close())
	}
	return m.network.Narrow(context.Background(), allow, refusals)
}
