package main

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// answer answers a request that need not wait for the host, and reports whether it
// has. The server must still hear of it, before any later request.
func (d *device) answer(request []byte) bool {
	const (
		opOpen, opRelease, opReleasedir, opSetlk, opSetlkw = 14, 18, 29, 32, 33
		nodeAt, openFlagsAt, releaseFlagsAt                = 16, 40, 48
		keepCache, noFlush                                 = 1 << 1, 1 << 5
	)
	ne := binary.NativeEndian
	onlyReads := func(flagsAt int) bool {
		return ne.Uint32(request[flagsAt:])&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY
	}
	var buffer [32]byte
	reply := buffer[:uniqueAt+8]
	switch op := ne.Uint32(request[opcodeAt:]); {
	case op == opSetlk || op == opSetlkw:
		d.locked = true
		return false
	case op == opReleasedir, op == opRelease && !d.locked && onlyReads(releaseFlagsAt):
	case op == opOpen && !d.systemChanged && ne.Uint64(request[nodeAt:])&fileshare.SystemNode != 0 && onlyReads(openFlagsAt):
		// No two requests have one number, so it can name the handle too.
		handle := fileshare.RelayHandle | ne.Uint64(request[uniqueAt:])
		reply = ne.AppendUint64(ne.AppendUint64(reply, handle), keepCache|noFlush)
	default:
		return false
	}
	ne.PutUint32(reply, uint32(len(reply)))
	copy(reply[uniqueAt:], request[uniqueAt:uniqueAt+8])
	_, _ = transfer(unix.SYS_WRITE, d.fd, reply)
	return true
}
