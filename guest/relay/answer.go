package main

import (
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// answer answers a request that need not wait for the host, and reports whether it
// has. The server must still hear of it, before any later request.
func (d *device) answer(message []byte) bool {
	r, _ := fuse.Parse(message)
	open, _, _ := fuse.Cut[fuse.OpenIn](r.Body)
	release, _, _ := fuse.Cut[fuse.ReleaseIn](r.Body)
	var buffer [32]byte
	reply := fuse.Append(buffer[:0], fuse.OutHeader{})
	switch op, locked := r.Opcode, d.locked.mayHave(r.Node); {
	case op == fuse.OpSetlk || op == fuse.OpSetlkw:
		d.locked.add(r.Node)
		return false
	case op == fuse.OpReleasedir, op == fuse.OpFlush && !locked, op == fuse.OpRelease && !locked && onlyReads(release.Flags):
	case op == fuse.OpOpen && !d.systemChanged && r.Node&fileshare.SystemNode != 0 && onlyReads(open.Flags):
		// No two requests have one number, so it can name the handle too.
		reply = fuse.Append(reply, fuse.OpenOut{Handle: fileshare.RelayHandle | r.Unique, Flags: fuse.OpenKeepCache | fuse.OpenNoFlush})
	default:
		return false
	}
	fuse.Append(reply[:0], fuse.OutHeader{Len: uint32(len(reply)), Unique: r.Unique})
	_, _ = transfer(unix.SYS_WRITE, d.fd, reply)
	return true
}

func onlyReads(flags uint32) bool { return flags&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY }

// nodeFilter is a set of nodes in constant space. A node that it takes for a member
// by mistake only costs a round trip.
type nodeFilter [1 << 10]uint64

func (f *nodeFilter) add(node uint64) { f[node/64%uint64(len(f))] |= 1 << (node % 64) }

func (f *nodeFilter) mayHave(node uint64) bool { return f[node/64%uint64(len(f))]&(1<<(node%64)) != 0 }
