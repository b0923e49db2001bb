package passthrough

import (
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The actor is shown the names of the cued change as they were before it. The
// guest caches none of those answers, so all others see what is there now.

// dummyBit marks the id of a node that exists only for the actor, in place of a
// file that is gone. The lowest bit is set for a directory.
const dummyBit = 1 << 62

func dummyAttr(id uint64) fuse.Attr {
	if id&1 != 0 {
		return fuse.Attr{Mode: unix.S_IFDIR, Nlink: 1}
	}
	return fuse.Attr{Mode: unix.S_IFREG, Nlink: 1}
}

func (e *export) replyDummy(kind uint16) error {
	e.lastID++
	id := dummyBit | e.lastID<<1
	if kind == unix.S_IFDIR {
		id |= 1
	}
	return reply(e, fuse.EntryOut{Node: id, AttrSeconds: 1, Attr: dummyAttr(id)})
}

// dummy answers for such a node.
func (e *export) dummy(r *request) error {
	switch r.Opcode {
	case fuse.OpGetattr, fuse.OpSetattr:
		return reply(e, fuse.AttrOut{Attr: dummyAttr(r.Node)})
	case fuse.OpOpen:
		return e.pretendOpen()
	}
	return unix.ENODATA
}

// pretendOpen gives the number zero, which no handle has, so nothing can be done with it.
func (e *export) pretendOpen() error {
	return reply(e, fuse.OpenOut{Flags: fuse.OpenNoFlush | fuse.OpenKeepCache})
}

// pretend answers the actor. It gets the handler only of what does not mutate.
func (e *export) pretend(r *request, op operation) error {
	c := e.act.cued
	switch r.Opcode {
	case fuse.OpLookup:
		return e.pretendLookup(r)
	case fuse.OpGetattr, fuse.OpSetattr:
		if _, err := r.node.stat(); err != nil {
			return reply(e, fuse.AttrOut{Attr: r.node.lastAttr()})
		}
		return e.getattr(r)
	case fuse.OpOpen:
		return e.pretendOpen()
	case fuse.OpMknod, fuse.OpMkdir, fuse.OpSymlink:
		if c != nil && c.events&unix.IN_CREATE != 0 && c.place.dir == r.node {
			e.endCue()
			if _, ok := c.current(); ok {
				if n, st, err := e.find(c.place); err == nil {
					return reply(e, n.entry(c.place.dir, &st))
				}
			}
			return e.replyDummy(c.kind())
		}
	case fuse.OpUnlink, fuse.OpRmdir, fuse.OpRename:
		return e.pretendToTakeName()
	}
	if op.mutates {
		return unix.EPERM
	}
	return op.handle(e, r)
}

func (e *export) pretendToTakeName() error {
	if !e.act.shown {
		return unix.EPERM
	}
	e.expireNames(e.act.cued)
	e.endCue()
	return nil
}

func (e *export) pretendLookup(r *request) error {
	peek := r.Body
	name, err := peek.LastName()
	c, p := e.act.cued, place{r.node, name}
	switch {
	case err != nil:
		return err
	case c == nil || p != c.place && p != c.to:
	case e.inTheWay(p) != nil && c.events&nameEvents != 0:
		e.endCue()
	case p == c.to || c.events&unix.IN_CREATE != 0:
		return unix.ENOENT
	case c.events&nameEvents != 0:
		return e.show(c)
	default:
		if _, ok := c.current(); !ok {
			return e.replyDummy(c.kind())
		}
	}
	n, st, err := e.find(p)
	if err != nil {
		return unix.ENOENT
	}
	return reply(e, n.entry(p.dir, &st))
}

// show gives the actor the file to remove or move. For a removal that is never the
// old node, which may have other names.
func (e *export) show(c *change) error {
	if e.act.shown = true; !c.isMove() || !e.knows(c.node) || c.node.lookups == 0 {
		return e.replyDummy(c.kind())
	}
	e.act.aside[c.node] = true
	return e.replyAlias(c.node)
}

// inTheWay returns the node at p, if harm would come of the guest's dropping that
// name: a directory would lose the mounts in it, and a program its own path.
func (e *export) inTheWay(p place) *node {
	if !e.knows(p.dir) || !e.act.seen[p] && !e.changes.seen[p] {
		return nil
	}
	if n := p.dir.entries[p.name]; n.isRunning() || n != nil && n.kind == unix.S_IFDIR && n.lookups > 0 && !e.act.aside[n] {
		return n
	}
	return nil
}

// pretendInLobby answers for the names that only the actor finds in the lobby.
func (e *export) pretendInLobby(r *request) error {
	switch r.Opcode {
	case fuse.OpUnlink, fuse.OpRmdir:
		return nil // an alias
	case fuse.OpRename:
		return e.pretendToTakeName()
	case fuse.OpLookup:
	default:
		return unix.EPERM
	}
	name, err := r.Body.LastName()
	switch c := e.act.cued; {
	case err != nil:
	case c != nil && c.isMove() && strings.HasPrefix(name, fileshare.NameMovedIn):
		return e.show(c)
	case c != nil && strings.HasPrefix(name, fileshare.NameAside):
		for _, p := range [...]place{c.place, c.to} {
			if n := e.inTheWay(p); n != nil && n.kind == unix.S_IFDIR {
				e.act.aside[n] = true
				return e.replyAlias(n)
			}
		}
	default:
		id, _ := strconv.ParseUint(name, 10, 64) // No node has the number zero.
		// A second name would move a directory.
		if n := e.nodes[id]; n != nil && n.lookups > 0 && (n.kind != unix.S_IFDIR || len(n.links)+int(n.tops) == 0) {
			return e.replyAlias(n)
		}
	}
	return unix.ENOENT
}

// replyAlias gives the actor a node under a name that it does not have.
func (e *export) replyAlias(n *node) error {
	out := fuse.EntryOut{Node: n.id, Attr: n.lastAttr()}
	if st, err := n.stat(); err == nil {
		n.observe(&st)
		out.Attr = n.attr(&st)
	}
	n.lookups++
	return reply(e, out)
}

// lastAttr is for a node that cannot be reached any longer. It is not to be cached.
func (n *node) lastAttr() fuse.Attr {
	return fuse.Attr{Ino: n.guestInode(), Size: uint64(n.size), Mode: uint32(n.mode), Nlink: 1}
}
