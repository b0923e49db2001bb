package passthrough

import (
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The replayer is shown the names of the announced change as they were before it. The
// guest caches none of those answers, so all others see what is there now.

// placeholderBit marks the id of a node that exists only for the replayer, in place of a
// file that is gone. The lowest bit is set for a directory.
const placeholderBit = 1 << 62

func placeholderAttr(id uint64) fuse.Attr {
	if id&1 != 0 {
		return fuse.Attr{Mode: unix.S_IFDIR, Nlink: 1}
	}
	return fuse.Attr{Mode: unix.S_IFREG, Nlink: 1}
}

func (rp *replay) replyPlaceholder(kind uint16) error {
	rp.lastID++
	id := placeholderBit | rp.lastID<<1
	if kind == unix.S_IFDIR {
		id |= 1
	}
	return reply(rp.export, fuse.EntryOut{Node: id, AttrSeconds: 1, Attr: placeholderAttr(id)})
}

// placeholder answers for such a node.
func (rp *replay) placeholder(r *request) error {
	switch r.Opcode {
	case fuse.OpGetattr, fuse.OpSetattr:
		return reply(rp.export, fuse.AttrOut{Attr: placeholderAttr(r.Node)})
	case fuse.OpOpen:
		return rp.simulateOpen()
	}
	return unix.ENODATA
}

// simulateOpen gives the number zero, which no handle has, so nothing can be done with it.
func (rp *replay) simulateOpen() error {
	return reply(rp.export, fuse.OpenOut{Flags: fuse.OpenNoFlush | fuse.OpenKeepCache})
}

// simulate answers the replayer. It gets the handler only of what does not mutate.
func (rp *replay) simulate(r *request, op operation) error {
	c := rp.step
	switch r.Opcode {
	case fuse.OpLookup:
		return rp.simulateLookup(r)
	case fuse.OpGetattr, fuse.OpSetattr:
		if _, err := r.node.stat(); err != nil {
			return reply(rp.export, fuse.AttrOut{Attr: r.node.lastAttr()})
		}
		return rp.getattr(r)
	case fuse.OpOpen:
		return rp.simulateOpen()
	case fuse.OpMknod, fuse.OpMkdir, fuse.OpSymlink:
		if c != nil && c.Events&unix.IN_CREATE != 0 && c.Place.dir == r.node {
			rp.endStep()
			if _, ok := current(c); ok {
				if n, st, err := rp.find(c.Place); err == nil {
					return reply(rp.export, n.entry(c.Place.dir, &st))
				}
			}
			return rp.replyPlaceholder(c.Kind())
		}
	case fuse.OpUnlink, fuse.OpRmdir, fuse.OpRename:
		return rp.simulateRemoval()
	}
	if op.mutates {
		return unix.EPERM
	}
	return op.handle(rp.export, r)
}

func (rp *replay) simulateRemoval() error {
	if !rp.shown {
		return unix.EPERM
	}
	rp.expireNames(rp.step)
	rp.endStep()
	return nil
}

func (rp *replay) simulateLookup(r *request) error {
	peek := r.Body
	name, err := peek.LastName()
	c, p := rp.step, place{r.node, name}
	switch {
	case err != nil:
		return err
	case c == nil || p != c.Place && p != c.To:
	case rp.inTheWay(p) != nil && c.Events&inotify.NameEvents != 0:
		rp.endStep()
	case p == c.To || c.Events&unix.IN_CREATE != 0:
		return unix.ENOENT
	case c.Events&inotify.NameEvents != 0:
		return rp.show(c)
	default:
		if _, ok := current(c); !ok {
			return rp.replyPlaceholder(c.Kind())
		}
	}
	n, st, err := rp.find(p)
	if err != nil {
		return unix.ENOENT
	}
	return reply(rp.export, n.entry(p.dir, &st))
}

// show gives the replayer the file to remove or move. For a removal that is never the
// old node, which may have other names.
func (rp *replay) show(c *change) error {
	if rp.shown = true; !c.IsMove() || !rp.knows(c.Node) || c.Node.lookups == 0 {
		return rp.replyPlaceholder(c.Kind())
	}
	rp.aside[c.Node] = true
	return rp.replyAlias(c.Node)
}

// inTheWay returns the node at p, if harm would come of the guest's dropping that
// name: a directory would lose the mounts in it, and a program its own path.
func (rp *replay) inTheWay(p place) *node {
	if !rp.knows(p.dir) || !rp.round.Seen(p) && !rp.changes.Seen(p) {
		return nil
	}
	if n := p.dir.entries[p.name]; n.isRunning() || n != nil && n.kind == unix.S_IFDIR && n.lookups > 0 && !rp.aside[n] {
		return n
	}
	return nil
}

// simulateInRoot answers for the names that only the replayer finds in the mount's root.
func (rp *replay) simulateInRoot(r *request) error {
	switch r.Opcode {
	case fuse.OpUnlink, fuse.OpRmdir:
		return nil // an alias
	case fuse.OpRename:
		return rp.simulateRemoval()
	case fuse.OpLookup:
	default:
		return unix.EPERM
	}
	name, err := r.Body.LastName()
	switch c := rp.step; {
	case err != nil:
	case c != nil && c.IsMove() && strings.HasPrefix(name, fileshare.NameMovedIn):
		return rp.show(c)
	case c != nil && strings.HasPrefix(name, fileshare.NameAside):
		for _, p := range [...]place{c.Place, c.To} {
			if n := rp.inTheWay(p); n != nil && n.kind == unix.S_IFDIR {
				rp.aside[n] = true
				return rp.replyAlias(n)
			}
		}
	default:
		id, _ := strconv.ParseUint(name, 10, 64) // No node has the number zero.
		// A second name would move a directory.
		if n := rp.nodes[id]; n != nil && n.lookups > 0 && (n.kind != unix.S_IFDIR || len(n.links)+int(n.tops) == 0) {
			return rp.replyAlias(n)
		}
	}
	return unix.ENOENT
}

// replyAlias gives the replayer a node under a name that it does not have.
func (rp *replay) replyAlias(n *node) error {
	out := fuse.EntryOut{Node: n.id, Attr: n.lastAttr()}
	if st, err := n.stat(); err == nil {
		n.observe(&st)
		out.Attr = n.attr(&st)
	}
	n.lookups++
	return reply(rp.export, out)
}

// lastAttr is for a node that cannot be reached any longer. It is not to be cached.
func (n *node) lastAttr() fuse.Attr {
	return fuse.Attr{Ino: n.guestInode(), Size: uint64(n.size), Mode: uint32(n.mode), Nlink: 1}
}
