package passthrough

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// handle is a file that the guest has open. Reads and writes go through the
// node's descriptor, which the handle pins.
type handle struct {
	id   uint64
	node *node
	// flags are those of the open.
	flags uint32
}

func (h *handle) writable() bool { return opensForWriting(h.flags) }

func opensForWriting(flags uint32) bool { return flags&unix.O_ACCMODE != unix.O_RDONLY }

// seesOpens is false where the guest opens files without asking, and keeps locks
// on them to itself. Below an overlay nothing is written, and overlayfs would not
// look a name up again.
func (e *export) seesOpens() bool {
	return !e.overlaid() && (!e.root || e.revision > saved.FirstRevision)
}

// handle returns the handle that a request names, if it is one of its node.
func (r *request) handle(id uint64) (*handle, error) {
	h := r.node.export.handles[id]
	if h == nil || h.node != r.node {
		return nil, unix.EBADF
	}
	return h, nil
}

// file returns the descriptor for a request on an open file. Directories have
// no handle.
func (r *request) file(id uint64, a access) (int, error) {
	// The relay cannot refuse an open for want of room for its handle.
	if r.node.export.seesOpens() && r.node.kind == unix.S_IFREG && (a == writing || id&fileshare.RelayHandle == 0) {
		h, err := r.handle(id)
		if err != nil {
			return -1, err
		}
		if a == writing && !h.writable() {
			return -1, unix.EBADF
		}
	}
	return r.node.descriptor(a)
}

func (e *export) roomForHandle() error {
	if e.seesOpens() && (e.used.handles.get() >= maxHandles || !e.spareDescriptor()) {
		return unix.ENFILE
	}
	return nil
}

// bypassesCache reports whether an open file's writes should go to the host as
// they are. The guest's cache cuts them at page boundaries, and another writer's
// append could land between the pieces. A file that is opened only to write, and
// keeps its contents, may get O_APPEND later.
func (e *export) bypassesCache(flags uint32) bool {
	if flags&unix.O_ACCMODE == unix.O_WRONLY {
		return flags&unix.O_APPEND != 0 || flags&(unix.O_TRUNC|unix.O_EXCL) == 0
	}
	return flags&unix.O_ACCMODE == unix.O_RDWR && flags&unix.O_APPEND != 0 && e.mapsDirect
}

// newHandle opens a node whose descriptor is ready.
func (e *export) newHandle(n *node, flags uint32) fuse.OpenOut {
	n.watchContent()
	out := fuse.OpenOut{Flags: fuse.OpenNoFlush}
	if n.watched() || !e.seesOpens() {
		out.Flags |= fuse.OpenKeepCache
	}
	if !e.seesOpens() {
		return out
	}
	if e.bypassesCache(flags) {
		out.Flags |= fuse.OpenDirect
	}
	// A flush releases POSIX locks when any descriptor closes, and costs a request
	// each time. Without it they go when the last one does.
	if n.locked || opensForWriting(flags) {
		out.Flags &^= fuse.OpenNoFlush
	}
	e.lastID++
	e.addHandle(&handle{id: e.lastID, node: n, flags: flags})
	out.Handle = e.lastID
	return out
}

func (e *export) addHandle(h *handle) {
	e.handles[h.id] = h
	e.countHandle(h, 1)
}

func (e *export) countHandle(h *handle, sign int32) {
	n := h.node
	e.used.handles.add(int(sign))
	n.handles += sign
	if h.writable() {
		n.writers += sign
	}
	if h.flags&fuse.OpenForExec != 0 {
		n.runners += sign
	}
	if h.flags&unix.O_ACCMODE == unix.O_RDWR {
		e.mappable += int(sign)
		e.deferred.schedule()
	}
	n.file.reconsider()
}

func (e *export) closeHandle(h *handle) {
	n := h.node
	h.dropLocks()
	delete(e.handles, h.id)
	e.countHandle(h, -1)
	n.maker = 0
	n.doneWriting()
	n.collect()
}

func (e *export) open(r *request, in fuse.OpenIn) error {
	if !e.seesOpens() {
		return unix.ENOSYS // the kernel never asks again
	}
	if err := e.roomForHandle(); err != nil {
		return err
	}
	n := r.node
	if r.answered {
		return e.openedByRelay(n, fileshare.RelayHandle|r.Unique, in.Flags)
	}
	defer n.doneWriting()
	if err := n.revalidate(r); err != nil {
		return err
	}
	if _, err := n.descriptor(accessFor(opensForWriting(in.Flags))); err != nil {
		return err
	}
	if err := n.checkPublic(unix.S_IROTH); err != nil {
		return err
	}
	// Only a guest that was restored from an older checkpoint leaves this to the open.
	if in.Flags&unix.O_TRUNC != 0 {
		// A truncating open holds off write-back, for which a notification may be waiting.
		r.ordered = false
		// The guest's kernel checks this for an open that only reads, but not until after the reply.
		if !opensForWriting(in.Flags) && n.isRunning() {
			return unix.ETXTBSY
		}
		if err := n.truncate(r, 0); err != nil {
			return err
		}
	} else {
		// A store to a mapping raises no event, and neither does a copy-up by overlayfs.
		n.refresh()
	}
	r.parked = in.Flags&fuse.OpenForExec != 0 && e.replay.holdsPrograms()
	return reply(e, e.newHandle(n, in.Flags))
}

// openedByRelay makes the handle that the guest has been given.
func (e *export) openedByRelay(n *node, id uint64, flags uint32) error {
	if e.handles[id] != nil || opensForWriting(flags) {
		return unix.EINVAL
	}
	if err := e.roomForHandle(); err != nil {
		return err
	}
	_, _ = n.descriptor(pathOnly) // If the file is gone, reading it will fail.
	e.addHandle(&handle{id: id, node: n, flags: flags})
	return nil
}

func (e *export) opendir(r *request) error {
	if e.overlaid() {
		return unix.ENOSYS
	}
	if err := r.node.revalidate(r); err != nil {
		return err
	}
	return e.replyOpendir(r.node.watched())
}

func (e *export) replyOpendir(cached bool) error {
	var out fuse.OpenOut
	if cached {
		out.Flags = fuse.OpenKeepCache | fuse.OpenCacheDir
	}
	return reply(e, out)
}

func (e *export) releasedir(*request) error { return nil }

func (e *export) create(r *request, in fuse.CreateIn, name string) error {
	p := place{r.node, name}
	if err := p.revalidateCreate(r); err != nil {
		return err
	}
	// O_EXCL, because a name that exists could be a device or a FIFO.
	n, st, err := e.makeFile(r, in, name, unix.O_CREAT|unix.O_EXCL|unix.O_NOFOLLOW)
	if errors.Is(err, unix.EEXIST) && in.Flags&unix.O_EXCL == 0 {
		// The host was first. The guest's kernel must look the name up again, and
		// check that the caller may open what it finds.
		return unix.ESTALE
	}
	if err != nil {
		return err
	}
	p.set(n)
	e.replyCreated(r, n, &st, in.Flags)
	e.created(p, nil)
	n.doneWriting()
	return nil
}

func (e *export) tmpfile(r *request, in fuse.CreateIn) error {
	if !e.spareDescriptor() {
		return unix.ENFILE
	}
	n, st, err := e.makeFile(r, in, ".", unix.O_TMPFILE|int(in.Flags&unix.O_EXCL))
	if err != nil {
		return err
	}
	e.replyCreated(r, n, &st, in.Flags)
	n.doneWriting()
	return nil
}

func (e *export) makeFile(r *request, in fuse.CreateIn, name string, flags int) (n *node, st unix.Statx_t, err error) {
	if err := e.roomForHandle(); err != nil {
		return nil, st, err
	}
	var fd int
	err = e.makeInode(r, in.Umask, nil, func(dir int, umask uint32) (err error) {
		fd, err = unix.Openat(dir, name, flags|unix.O_RDWR|unix.O_CLOEXEC, e.allowedMode(unix.S_IFREG, in.Mode)&^umask)
		return err
	})
	if err != nil {
		return nil, st, err
	}
	if st, err = statAt(fd, ""); err != nil {
		closeFD(fd)
		return nil, st, err
	}
	e.lastID++
	n = e.newNode(e.lastID, r.node.tree, &st)
	n.adopt(fd, writing)
	n.chargeNew(&st)
	return n, st, nil
}

func (e *export) replyCreated(r *request, n *node, st *unix.Statx_t, flags uint32) {
	e.out = fuse.Append(e.out, n.entry(r.node, st))
	opened := e.newHandle(n, flags)
	e.out = fuse.Append(e.out, opened)
	n.maker = r.PID
	r.forecastNew(n, st)
}

func (e *export) flush(r *request, in fuse.ReleaseIn) error {
	if !e.seesOpens() {
		return unix.ENOSYS
	}
	if _, err := r.handle(in.Handle); err != nil {
		return err
	}
	if locks := r.node.locks; locks != nil {
		locks.DropOwner(in.LockOwner)
		e.waiters.Hurry()
	}
	return nil
}

func (e *export) release(r *request, in fuse.ReleaseIn) error {
	if !e.seesOpens() {
		return nil
	}
	h, err := r.handle(in.Handle)
	if err == nil {
		e.closeHandle(h)
	}
	return err
}
