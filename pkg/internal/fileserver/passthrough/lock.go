package passthrough

import (
	"cmp"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/filelock"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// lockState returns the node's locks. Most nodes never have any.
func (n *node) lockState() *filelock.File {
	if n.locks == nil {
		n.locks = filelock.New(n, &n.export.used.lockRanges.Int64)
	}
	return n.locks
}

func (n *node) OpenForLock(write bool) (int, error) {
	if !n.export.spareDescriptor() {
		return -1, unix.ENOLCK
	}
	fd, err := n.reopen(accessFor(write))
	if err == nil {
		n.export.used.descriptors.add(1)
		n.countDescriptors(1)
	}
	return fd, err
}

func (n *node) CloseForLock(fd int, write bool) {
	closeFD(fd)
	n.countDescriptors(-1)
	if n.export.used.descriptors.add(-1); write {
		n.export.readEvents(&ownChange{node: n, closed: true})
	}
}

func (r *request) lockHandle(in fuse.LockIn) (*handle, error) {
	if in.Lock.Start < 0 || in.Lock.End < in.Lock.Start || in.Lock.Type > unix.F_UNLCK {
		return nil, unix.EINVAL
	}
	return r.handle(in.Handle)
}

func (e *export) getlk(r *request, in fuse.LockIn) error {
	if _, err := r.lockHandle(in); err != nil {
		return err
	}
	fd, err := r.node.descriptor(reading)
	if err != nil {
		return err
	}
	held, err := r.node.lockState().Query(&in, fd)
	if err != nil {
		return err
	}
	return reply(e, held)
}

func (e *export) setlk(r *request, in fuse.LockIn) error {
	h, err := r.lockHandle(in)
	if err != nil {
		return err
	}
	err = h.tryLock(in)
	if errors.Is(err, unix.EAGAIN) && r.Opcode == fuse.OpSetlkw {
		return cmp.Or(h.awaitLock(in, r.Unique), errNoReply)
	}
	if err == nil {
		e.waiters.Hurry() // it may have been a release or a downgrade
		r.ordered = in.Lock.Type != unix.F_UNLCK
	}
	return err
}

// tryLock never waits. Once it has a lock, it queues the invalidations for what
// the last holder wrote; the reply must be ordered after them.
func (h *handle) tryLock(in fuse.LockIn) (err error) {
	n, isFlock := h.node, in.Flags&fuse.LockFlock != 0
	if isFlock {
		err = n.lockState().Flock(h.id, in.Lock.Type)
	} else {
		err = n.lockState().SetRange(&in, h.writable() && !n.tree.readOnly, n.guardWAL)
	}
	if err == nil && in.Lock.Type != unix.F_UNLCK {
		n.locked = n.locked || !isFlock
		n.export.readEvents(nil)
		n.invalidateIfUnsure()
	}
	return err
}

func (h *handle) awaitLock(in fuse.LockIn, unique uint64) error {
	e := h.node.export
	return e.waiters.Add(&filelock.Waiter{
		Export: e.id, Unique: unique, File: h.node.locks, In: in,
		Try: func() error { return h.tryLock(in) },
		Reply: func(err error) {
			if err == nil {
				e.replyLater(fileshare.KindOrdered, unique, nil)
			} else {
				e.replyLater(fileshare.KindMessage, unique, err)
			}
		},
	})
}

// dropLocks releases what was locked, or is awaited, through the handle.
func (h *handle) dropLocks() {
	if locks, waiters := h.node.locks, &h.node.export.waiters; locks != nil {
		waiters.Cancel(func(w *filelock.Waiter) bool { return w.File == locks && w.In.Handle == h.id }, unix.EBADF)
		locks.DropHandle(h.id)
		waiters.Hurry()
	}
}
