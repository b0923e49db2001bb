package passthrough

import (
	"cmp"
	"errors"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// makeInode runs create as the caller, so that the host's kernel decides owner,
// group and ACL as it would for a local process. create clears umask from the mode.
// linked is the node that only gets another name, or nil.
func (e *export) makeInode(r *request, umask uint32, linked *node, create func(dir int, umask uint32) error) error {
	if !e.room() {
		return unix.ENFILE
	}
	dir, err := r.node.descriptor(pathOnly)
	if err != nil {
		return err
	}
	if umask &= 0o777; umask != 0 && hasDefaultACL(e.pathOf(dir)) {
		umask = 0 // the ACL takes its place
	}
	return r.paying(oneMoreName, func() error {
		if linked != nil {
			if err := linked.disarm(); err != nil {
				return err
			}
		}
		return asUser(r.UID, r.GID, func() error { return create(dir, umask) })
	}, r.node, linked)
}

// created follows the making of a name. linked is the node that it was linked to.
func (e *export) created(p place, linked *node) {
	e.readEvents(&ownChange{node: linked, names: []nameChange{{p, unix.IN_CREATE}}})
}

// makeEntry makes a name with create, and answers with what is there.
func (e *export) makeEntry(r *request, name string, umask uint32, create func(dir int, umask uint32) error) error {
	if err := e.makeInode(r, umask, nil, create); err != nil {
		return err
	}
	p := place{r.node, name}
	e.created(p, nil)
	n, st, err := e.find(p)
	if err != nil {
		if account := p.dir.payer(); account != nil {
			account.Charge(budget.BlockSize)
		}
		return err
	}
	n.chargeNew(&st)
	return reply(e, n.entry(p.dir, &st))
}

func (e *export) mkdir(r *request, in fuse.MkdirIn, name string) error {
	return e.makeEntry(r, name, in.Umask, func(dir int, umask uint32) error {
		return unix.Mkdirat(dir, name, in.Mode&0o7777&^umask)
	})
}

func (e *export) mknod(r *request, in fuse.MknodIn, name string) error {
	// Lacking CAP_MKNOD is not enough: anyone may make the device 0:0.
	if kind := in.Mode & unix.S_IFMT; kind != unix.S_IFREG && kind != unix.S_IFIFO && kind != unix.S_IFSOCK {
		return unix.EPERM
	}
	return e.makeEntry(r, name, in.Umask, func(dir int, umask uint32) error {
		return unix.Mknodat(dir, name, in.Mode&unix.S_IFMT|e.allowedMode(unix.S_IFREG, in.Mode)&^umask, 0)
	})
}

func (e *export) symlink(r *request) error {
	name, err := r.Body.Name()
	if err != nil {
		return err
	}
	target, err := r.Body.Text(unix.PathMax - 1)
	if err != nil {
		return err
	}
	if len(r.Body) > 0 {
		return unix.EINVAL
	}
	return e.makeEntry(r, name, 0, func(dir int, _ uint32) error { return unix.Symlinkat(target, dir, name) })
}

func (e *export) link(r *request, id uint64, name string) error {
	n, err := e.nodeOfKind(id, 0)
	if err != nil {
		return err
	}
	if n.kind == unix.S_IFCHR || n.kind == unix.S_IFBLK {
		return unix.EPERM
	}
	for _, link := range n.links {
		if link.dir.tree == r.node.tree {
			n.follow(link)
		}
	}
	// The host would refuse too, but only after the file had been disarmed.
	if n.tree != r.node.tree {
		return unix.EXDEV
	}
	path, err := n.path()
	if err != nil {
		return err
	}
	err = e.makeInode(r, 0, n, func(dir int, _ uint32) error {
		return unix.Linkat(unix.AT_FDCWD, path, dir, name, unix.AT_SYMLINK_FOLLOW)
	})
	if err != nil {
		return err
	}
	if n.watchID == 0 {
		n.watch()
	}
	p := place{r.node, name}
	p.set(n)
	e.created(p, n)
	st, err := n.settle(false)
	if err != nil {
		return err
	}
	return reply(e, n.entry(p.dir, &st))
}

// keep opens what is at p before it loses the name. The guest may have it open
// without the server knowing, and is given until it forgets the node.
func (p place) keep() *node {
	n := p.dir.entries[p.name]
	if n != nil {
		_, _ = n.descriptor(pathOnly) // if it is gone already, there is nothing to keep
	}
	return n
}

// refresh brings the record of a node up to date after a change that left its
// data alone. n may be nil.
func (n *node) refresh() {
	if n == nil || n.file == nil {
		return
	}
	if st, err := n.stat(); err == nil {
		n.observe(&st)
	}
}

func (e *export) remove(r *request) error {
	name, err := r.Body.LastName()
	if err != nil {
		return err
	}
	flags := 0
	if r.Opcode == fuse.OpRmdir {
		flags = unix.AT_REMOVEDIR
	}
	p := place{r.node, name}
	if err := p.checkNotMounted(); err != nil {
		return err
	}
	n := p.keep()
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return err
	}
	if err := r.paying(nil, func() error { return unix.Unlinkat(dir, name, flags) }, p.dir); err != nil {
		return err
	}
	p.clear()
	n.nameRemoved()
	e.readEvents(&ownChange{node: n, names: []nameChange{{p, unix.IN_DELETE}}})
	return nil
}

func parseRename(r *request) (in fuse.RenameIn, oldName, newName string, err error) {
	if r.Opcode == fuse.OpRename2 {
		in, err = fuse.Take[fuse.RenameIn](&r.Body)
	} else {
		in.NewDir, err = fuse.Take[uint64](&r.Body)
	}
	if err == nil {
		oldName, err = r.Body.Name()
	}
	if err == nil {
		newName, err = r.Body.LastName()
	}
	// RENAME_WHITEOUT would leave a device node behind.
	if err == nil && in.Flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
		err = unix.EINVAL
	}
	return in, oldName, newName, err
}

func (e *export) rename(r *request) error {
	in, oldName, newName, err := parseRename(r)
	if err != nil {
		return err
	}
	newDir, err := e.nodeOfKind(in.NewDir, unix.S_IFDIR)
	if err != nil {
		return err
	}
	from, to := place{r.node, oldName}, place{newDir, newName}
	if err := cmp.Or(from.checkNotMounted(), to.checkNotMounted()); err != nil {
		return err
	}
	exchange := in.Flags&unix.RENAME_EXCHANGE != 0
	moved, movedErr := from.known()
	defer moved.collect()
	replaced, replacedErr := to.keep(), error(nil)
	var swapped *node
	if exchange {
		replaced, replacedErr = to.known()
		swapped = replaced
		defer swapped.collect()
	}
	fromFD, fromErr := from.dir.descriptor(pathOnly)
	toFD, toErr := to.dir.descriptor(pathOnly)
	if err := errors.Join(movedErr, replacedErr, fromErr, toErr); err != nil {
		return err
	}
	err = r.paying(longerName(to.dir), func() error {
		if from.dir != to.dir {
			if err := cmp.Or(moved.disarmMoved(), swapped.disarmMoved()); err != nil {
				return err
			}
		}
		return unix.Renameat2(fromFD, oldName, toFD, newName, uint(in.Flags))
	}, to.dir, from.dir, moved, swapped)
	if err != nil {
		return err
	}

	own := ownChange{node: replaced, names: []nameChange{{from, unix.IN_MOVED_FROM}, {to, unix.IN_MOVED_TO}}}
	from.clear()
	to.clear()
	to.moveIn(moved)
	if exchange {
		own.names = append(own.names, nameChange{to, unix.IN_MOVED_FROM}, nameChange{from, unix.IN_MOVED_TO})
		from.moveIn(replaced)
		replaced.refresh()
	} else if replaced != moved {
		replaced.nameRemoved()
	}
	moved.refresh()
	e.readEvents(&own)
	if to.dir != from.dir {
		r.forecastDir(to.dir)
	}
	return nil
}

// moveIn follows the guest's kernel, which moves a cached name along with its
// timeout. That is sound only if the name is known and is watched where it lands.
func (p place) moveIn(n *node) {
	if n != nil {
		p.set(n)
	}
	if n == nil || p.dir.watchID == 0 {
		p.expire()
	}
	if n != nil && !n.watched() {
		n.distrust()
	}
}

// checkNotMounted fails with EBUSY if something is mounted on p: a cover in the
// export's own tree, a mount of the host's that the tree leaves out, or the guest's own.
func (p place) checkNotMounted() error {
	if p.isReserved() {
		return unix.EBUSY
	}
	e := p.dir.export
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return err
	}
	if st, err := statAt(dir, p.name); err == nil && e.identify(&st).cover {
		return unix.EBUSY
	}
	points, err := e.server.mounts.Named(p.name)
	if len(points) == 0 {
		return err
	}
	// The path of a file in a detached mount starts at that mount's top.
	fromTop, err := os.Readlink(e.pathOf(dir))
	if err != nil {
		return err
	}
	st, err := statAt(dir, "")
	if err != nil || e.mounts[st.Mnt_id] == nil {
		return unix.EBUSY
	}
	here := e.mounts[st.Mnt_id].Origin
	if here.Path = path.Join(here.Path, fromTop, p.name); slices.Contains(points, here) {
		return unix.EBUSY
	}
	return nil
}
