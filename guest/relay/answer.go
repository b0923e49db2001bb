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
		opOpen, opRelease, opFlush, opReleasedir, opSetlk, opSetlkw = 14, 18, 25, 29, 32, 33
		nodeAt, openFlagsAt, releaseFlagsAt                         = 16, 40, 48
		keepCache, noFlush                                          = 1 << 1, 1 << 5
	)
	ne := binary.NativeEndian
	onlyReads := func(flagsAt int) bool {
		return ne.Uint32(request[flagsAt:])&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY
	}
	var buffer [32]byte
	reply := buffer[:uniqueAt+8]
	switch op, node := ne.Uint32(request[opcodeAt:]), ne.Uint64(request[nodeAt:]); {
	case op == opSetlk || op == opSetlkw:
		d.locked.add(node)
		return false
	case op == opReleasedir, op == opFlush && !d.locked.mayHave(node), op == opRelease && !d.locked.mayHave(node) && onlyReads(releaseFlagsAt):
	case op == opOpen && !d.systemChanged && node&fileshare.SystemNode != 0 && onlyReads(openFlagsAt):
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

// nodeFilter is a set of nodes in constant space. A node that it takes for a member
// by mistake only costs a round trip.
type nodeFilter [1 << 10]uint64

func (f *nodeFilter) add(node uint64) { f[node/64%uint64(len(f))] |= 1 << (node % 64) }

func (f *nodeFilter) mayHave(node uint64) bool { return f[node/64%uint64(len(f))]&(1<<(node%64)) != 0 }
