package protocol

import (
	"encoding/binary"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

// StreamSocket leads to one of a created container's [Socket]s. It carries the
// socket's index to the guest and an [Error] back, empty for none. Then it holds
// a session of its own, in which the guest opens a stream for each connection,
// and both ends call [JoinSocket]. Its header names the container's first process.
const StreamSocket StreamKind = "socket"

// MaxSocketConnections bounds those of one socket. Further ones wait.
const MaxSocketConnections = 64

// Socket is one that the guest listens on, in place of the host's.
type Socket struct {
	// Mount is the index in Spec.Mounts of the socket, or of a folder that has it at Below.
	Mount int    `json:"mount"`
	Below string `json:"below,omitempty"`
	UID   uint32 `json:"uid"`
	GID   uint32 `json:"gid"`
	Mode  uint32 `json:"mode"`
}

// JoinSocket carries a connection over a stream, and closes both. It returns when
// the other end has closed the stream too.
//
// A stream has one way to end and a socket has two, which servers tell apart. So
// bytes cross in counted chunks: an empty one stands for shutdown, and the end of
// the stream for close.
func JoinSocket(conn *net.UnixConn, stream net.Conn) {
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		defer stream.Close()
		if sendChunks(stream, conn) == nil {
			awaitHangUp(conn)
		}
	}()
	receiveChunks(conn, stream)
	conn.Close()
	<-sent
}

const (
	countSize    = 2
	maxChunkSize = 16 << 10
)

func sendChunks(stream io.Writer, conn io.Reader) error {
	chunk := make([]byte, countSize+maxChunkSize)
	for {
		size, _ := conn.Read(chunk[countSize:]) // A failure is an end too.
		binary.BigEndian.PutUint16(chunk, uint16(size))
		if _, err := stream.Write(chunk[:countSize+size]); err != nil || size == 0 {
			return err
		}
	}
}

// receiveChunks drops what the socket no longer takes, since its last words may
// still be on their way out.
func receiveChunks(conn *net.UnixConn, stream io.Reader) {
	chunk := make([]byte, maxChunkSize)
	for {
		if _, err := io.ReadFull(stream, chunk[:countSize]); err != nil {
			return
		}
		size := int(binary.BigEndian.Uint16(chunk))
		if size > maxChunkSize {
			conn.Close()
			_, _ = io.Copy(io.Discard, stream)
			return
		}
		if _, err := io.ReadFull(stream, chunk[:size]); err != nil {
			return
		}
		if size == 0 {
			_ = conn.CloseWrite()
		} else {
			_, _ = conn.Write(chunk[:size])
		}
	}
}

// awaitHangUp returns when nothing can pass either way, or conn is closed.
func awaitHangUp(conn *net.UnixConn) {
	raw, _ := conn.SyscallConn() // It fails only for a nil connection.
	_ = raw.Read(func(fd uintptr) bool {
		for {
			// With no event asked for, only a hang-up counts.
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd)}}, 0); err != unix.EINTR {
				return n != 0
			}
		}
	})
}
