package main

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// answer answers a request that need not wait for the host, and reports whether it
// has. The server must still hear of it, before any later request.
func (d *device) answer(r fuse.Request) bool {
	open, _, _ := fuse.Cut[fuse.OpenIn](r.Body)
	switch op := r.Opcode; {
	case op == fuse.OpSetlk || op == fuse.OpSetlkw:
		d.locked.add(r.Node)
		return false
	case op == fuse.OpSetattr:
		return d.answerTimes(r)
	case op == fuse.OpReleasedir, (op == fuse.OpFlush || op == fuse.OpRelease) && !d.locked.mayHave(r.Node) && d.late.node != r.Node:
		d.replyEmpty(r, 0)
	case op == fuse.OpOpen && !d.systemChanged && r.Node&fileshare.SystemNode != 0 && onlyReads(open.Flags):
		// No two requests have one number, so it can name the handle too.
		reply(d, r, fuse.OpenOut{Handle: fileshare.RelayHandle | r.Unique, Flags: fuse.OpenKeepCache | fuse.OpenNoFlush})
	default:
		return false
	}
	return true
}

// isUrgent is for an answered request. The host cannot run a file that it thinks is open for writing.
func isUrgent(r fuse.Request) bool {
	release, _, _ := fuse.Cut[fuse.ReleaseIn](r.Body)
	return r.Opcode == fuse.OpRelease && !onlyReads(release.Flags)
}

func reply[T any](d *device, r fuse.Request, body T) {
	var buffer [128]byte
	header := fuse.OutHeader{Unique: r.Unique}
	header.Len = uint32(unsafe.Sizeof(header) + unsafe.Sizeof(body))
	_, _ = transfer(unix.SYS_WRITE, d.fd, fuse.Append(fuse.Append(buffer[:0], header), body))
}

// replyEmpty takes zero, or an error's number with a minus sign.
func (d *device) replyEmpty(r fuse.Request, status int32) {
	var buffer [16]byte
	_, _ = transfer(unix.SYS_WRITE, d.fd, fuse.Append(buffer[:0], fuse.OutHeader{Len: uint32(len(buffer)), Error: status, Unique: r.Unique}))
}

func onlyReads(flags uint32) bool { return flags&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY }

// nodeFilter is a set of nodes in constant space. A node that it takes for a member
// by mistake only costs a round trip.
type nodeFilter [1 << 10]uint64

func (f *nodeFilter) add(node uint64) { f[node/64%uint64(len(f))] |= 1 << (node % 64) }

func (f *nodeFilter) mayHave(node uint64) bool { return f[node/64%uint64(len(f))]&(1<<(node%64)) != 0 }
