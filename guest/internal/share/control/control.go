// Package control defines the messages between the agent and the file relay.
// They travel over a SOCK_SEQPACKET pair, one to a packet.
package control

import (
	"encoding/binary"
	"fmt"
	"io"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// RelayFD is the relay's end of the pair.
const RelayFD = 3

// Dir holds the mount points.
const Dir = "/run/share"

// MountPoint returns where an export is mounted.
func MountPoint(id fileshare.ExportID) string {
	return Dir + "/" + strconv.FormatUint(uint64(id), 10)
}

// Op is a message's verb.
type Op uint32

const (
	// Attach carries the stream to the host.
	Attach Op = iota + 1
	// Mount carries the FUSE device of an export.
	Mount
	// Unmount ends the FUSE connection of an export.
	Unmount
	// Sync is echoed when earlier host changes have been invalidated.
	Sync
	// Flush is echoed when the host has answered every request that the kernel
	// had issued. The echo's Value counts the page write-backs among them since
	// the relay started.
	Flush
	// Full reports a request that the budget refused. Value is its pid, and Command its name.
	Full
	// Prune asks the agent to forget an export's unused names and inodes. The echo
	// of a later Sync follows it.
	Prune
	// KeepTime lets the relay step the clock forward to the host's.
	KeepTime
	// Changed says that an export has changes for the guest's watchers.
	Changed
	// Detach is echoed when the stream has ended. Requests wait for the next Attach.
	Detach
	// WriteBack asks the agent to write an export's shared mappings back.
	WriteBack
)

// Message is one packet, as it lies in memory: both ends are of one build.
type Message struct {
	Op     Op
	Export fileshare.ExportID
	// Call pairs an echo with its request.
	Call  uint64
	Value uint64
	// Command is padded with zeros.
	Command [16]byte
}

const size = 40

// Send writes m, along with any descriptors.
func Send(socket int, m Message, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	for {
		if err := unix.Sendmsg(socket, fuse.Append(nil, m), rights, nil, unix.MSG_NOSIGNAL); err != unix.EINTR {
			return err
		}
	}
}

// Receive waits for a message. The descriptor is -1 if it carried none.
func Receive(socket int) (m Message, fd int, err error) {
	b, oob := make([]byte, size), make([]byte, unix.CmsgSpace(4))
	n, oobn, _, _, err := unix.Recvmsg(socket, b, oob, unix.MSG_CMSG_CLOEXEC)
	switch {
	case err == unix.EINTR:
		return Receive(socket)
	case err != nil:
		return m, -1, err
	case n == 0:
		return m, -1, io.EOF
	case n != size:
		return m, -1, fmt.Errorf("control message of %d bytes", n)
	}
	fd = -1
	if oobn >= unix.CmsgLen(4) {
		fd = int(binary.NativeEndian.Uint32(oob[unix.CmsgLen(0):]))
	}
	m, _, _ = fuse.Cut[Message](b)
	return m, fd, nil
}
