package main

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// forecasts are the server's latest. One that another displaces only costs a round trip.
type forecasts [16]fileshare.Forecast

func (fs *forecasts) of(node uint64) *fileshare.Forecast { return &fs[node%uint64(len(fs))] }

func (fs *forecasts) add(f fileshare.Forecast) {
	if *fs.of(f.Node) = f; f.Node == 0 {
		clear(fs[:])
	}
}

func (fs *forecasts) drop(node uint64) {
	if f := fs.of(node); f.Node == node {
		*f = fileshare.Forecast{}
	}
}

// allow returns the answers that a request may be given.
func (fs *forecasts) allow(r fuse.Request) fileshare.Answers {
	switch f := fs.of(r.Node); {
	case f.Node != r.Node:
		return 0
	case f.Thread != r.PID:
		return f.Allows & fileshare.AnswerNoCapabilities
	default:
		return f.Allows
	}
}

func (d *device) lastReleased(node uint64) *uint64 { return &d.released[node%uint64(len(d.released))] }

// addForecast allows for a close that has passed the forecast on its way. No other would confirm the times.
func (d *device) addForecast(f fileshare.Forecast) {
	if *d.lastReleased(f.Node) == f.Node {
		f.Allows &^= fileshare.AnswerTimes
	}
	d.forecasts.add(f)
}

// answerQuery answers a request that the server need not hear of, and reports whether it has.
func (d *device) answerQuery(r fuse.Request) bool {
	allows := d.forecasts.allow(r)
	room, name, _ := fuse.Cut[fuse.Count](r.Body)
	switch op := r.Opcode; {
	case op == fuse.OpGetattr && allows&fileshare.AnswerAttr != 0:
		f := d.forecasts.of(r.Node)
		f.Allows &^= fileshare.AnswerAttr
		reply(d, r, f.Attr)
	case op == fuse.OpGetxattr && allows&fileshare.AnswerNoXattrs != 0,
		op == fuse.OpGetxattr && allows&fileshare.AnswerNoCapabilities != 0 && string(name) == "security.capability\x00":
		d.replyEmpty(r, -int32(unix.ENODATA))
	case op == fuse.OpListxattr && allows&fileshare.AnswerNoXattrs != 0 && room.N == 0:
		reply(d, r, fuse.Count{})
	case op == fuse.OpListxattr && allows&fileshare.AnswerNoXattrs != 0:
		d.replyEmpty(r, 0)
	case op == fuse.OpIoctl:
		// The server has none. Python asks of each file that it opens whether it is a terminal.
		d.replyEmpty(r, -int32(unix.ENOSYS))
	default:
		return false
	}
	return true
}

// unconfirmed is the one file whose times have been answered for, and may not be on the host yet.
// The server takes requests in order, so the reply to any later one for the file confirms them.
type unconfirmed struct {
	node uint64
	// requests are the answered ones, and witness is the later one or zero.
	requests []uint64
	witness  uint64
	// closing says that the witness is a close.
	closing bool
	// failure is the server's, for the next close.
	failure int32
}

// answerTimes reports whether it has answered a SETATTR.
func (d *device) answerTimes(r fuse.Request) bool {
	const most = 4
	in, _, _ := fuse.Cut[fuse.SetattrIn](r.Body)
	f, late := d.forecasts.of(r.Node), &d.late
	attr := f.Attr.Attr
	if d.forecasts.allow(r)&fileshare.AnswerTimes == 0 || !in.OnlyTimes(attr.UID, attr.GID) ||
		late.node != 0 && (late.node != r.Node || late.witness != 0 || len(late.requests) == most) {
		return false
	}
	late.node, late.requests = r.Node, append(late.requests, r.Unique)
	// Only the host knows the new times, so the kernel may not cache this.
	f.Allows &^= fileshare.AnswerAttr
	reply(d, r, fuse.AttrOut{Attr: attr})
	return true
}

// passOn follows a request that the server is to answer.
func (u *unconfirmed) passOn(r fuse.Request) {
	switch {
	case r.Node != u.node || u.closing:
	case r.Opcode == fuse.OpFlush, r.Opcode == fuse.OpRelease:
		u.witness, u.closing = r.Unique, true
	case r.Opcode == fuse.OpSetattr, r.Opcode == fuse.OpSetxattr, r.Opcode == fuse.OpWrite:
		u.witness = r.Unique
	}
}

// review sees each reply first, and reports whether the kernel is to get it.
func (u *unconfirmed) review(header *fuse.OutHeader) bool {
	switch {
	case slices.Contains(u.requests, header.Unique):
		u.failure = header.Error
		return false
	case header.Unique != u.witness:
	case u.closing:
		header.Error = cmp.Or(header.Error, u.failure)
		fallthrough
	case u.failure == 0:
		*u = unconfirmed{requests: u.requests[:0]}
	}
	return true
}
