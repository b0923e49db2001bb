package passthrough

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// lockOwner holds one guest process's POSIX locks on one file. They are locks of
// an open file description on the host, which conflict with each other and with
// the POSIX locks of host processes.
type lockOwner struct {
	fd       int
	writable bool
	// via is the handle last used. Its release drops the locks if no flush has.
	via    *handle
	ranges []fuse.Lock
}

// withRange returns ranges after l has been set or cleared in them. Both lists
// are sorted and disjoint, with neighbours of one type joined.
func withRange(ranges []fuse.Lock, l fuse.Lock) []fuse.Lock {
	out := make([]fuse.Lock, 0, len(ranges)+2)
	add := func(next fuse.Lock) {
		if last := len(out) - 1; last >= 0 && out[last].Type == next.Type && out[last].End == next.Start-1 {
			out[last].End = next.End
		} else if next.Type != unix.F_UNLCK {
			out = append(out, next)
		}
	}
	for _, old := range ranges {
		if old.Start < l.Start {
			old.End = min(old.End, l.Start-1)
			add(old)
		}
	}
	add(l)
	for _, old := range ranges {
		if old.End > l.End {
			old.Start = max(old.Start, l.End+1)
			add(old)
		}
	}
	return out
}

func conflicts(a, b fuse.Lock) bool {
	return a.Start <= b.End && b.Start <= a.End && (a.Type == unix.F_WRLCK || b.Type == unix.F_WRLCK)
}

func hostLock(l fuse.Lock) *unix.Flock_t {
	host := &unix.Flock_t{Type: int16(l.Type), Start: l.Start}
	if l.End != math.MaxInt64 {
		host.Len = l.End - l.Start + 1
	}
	return host
}

func (e *export) takeLock(r *request) (fuse.LockIn, *handle, error) {
	in, err := fuse.Take[fuse.LockIn](&r.Body)
	if err != nil {
		return in, nil, err
	}
	if in.Lock.Start < 0 || in.Lock.End < in.Lock.Start || in.Lock.Type > unix.F_UNLCK {
		return in, nil, unix.EINVAL
	}
	h, err := e.handleOf(r, in.Handle)
	return in, h, err
}

func (e *export) getlk(r *request) error {
	in, _, err := e.takeLock(r)
	if err != nil {
		return err
	}
	if _, held, ok := e.blocker(r.node, &in); ok {
		return reply(e, held)
	}
	if e.isReserved(r.node, in.Lock) {
		return reply(e, fuse.Lock{Type: unix.F_UNLCK})
	}
	fd, err := r.node.descriptor(reading)
	if err != nil {
		return err
	}
	if owner := e.locks[r.node][in.Owner]; owner != nil {
		fd = owner.fd
	}
	host := hostLock(in.Lock)
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, host); err != nil {
		return err
	}
	// The holder is outside the guest, so it has no pid there.
	held := fuse.Lock{Type: uint32(host.Type), Start: host.Start, End: math.MaxInt64}
	if host.Len > 0 {
		held.End = host.Start + host.Len - 1
	}
	return reply(e, held)
}

// blocker returns a lock within the guest that stands in the way of in.
func (e *export) blocker(n *node, in *fuse.LockIn) (owner uint64, held fuse.Lock, ok bool) {
	for id, other := range e.locks[n] {
		for _, held := range other.ranges {
			if id != in.Owner && conflicts(held, in.Lock) {
				return id, held, true
			}
		}
	}
	return 0, fuse.Lock{}, false
}

func (e *export) setlk(r *request) error {
	in, h, err := e.takeLock(r)
	if err != nil {
		return err
	}
	err = e.tryLock(h, &in)
	if errors.Is(err, unix.EAGAIN) && r.Opcode == fuse.OpSetlkw {
		return e.waiters.add(&lockWaiter{export: e, handle: h, unique: r.Unique, in: in})
	}
	if err == nil {
		e.waiters.hurry() // it may have been a release or a downgrade
		r.ordered = in.Lock.Type != unix.F_UNLCK
	}
	return err
}

// tryLock never waits. Once it has a lock, it queues the invalidations for what
// the last holder wrote; the reply must be ordered after them.
func (e *export) tryLock(h *handle, in *fuse.LockIn) (err error) {
	if in.Flags&fuse.LockFlock != 0 {
		err = e.tryFlock(h, in.Lock.Type)
	} else {
		err = e.tryRange(h, in)
	}
	if err == nil && in.Lock.Type != unix.F_UNLCK {
		e.readEvents(nil)
		h.node.invalidateIfUnsure()
	}
	return err
}

func (e *export) openForLock(n *node, a access) (int, error) {
	if !e.spareDescriptor() {
		return -1, unix.ENOLCK
	}
	fd, err := n.reopen(a)
	if err == nil {
		e.used.descriptors.add(1)
	}
	return fd, err
}

func (e *export) closeLock(fd int) {
	closeFD(fd)
	e.used.descriptors.add(-1)
	e.waiters.hurry()
}

func (e *export) tryFlock(h *handle, kind uint32) (err error) {
	if h.flock < 0 {
		if h.flock, err = e.openForLock(h.node, reading); err != nil {
			return err
		}
	}
	how := [...]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[kind]
	err = unix.Flock(h.flock, how|unix.LOCK_NB)
	// A conversion that fails has given the old lock up.
	if h.flocked = nil; err == nil && kind != unix.F_UNLCK {
		h.flocked = &kind
	}
	return err
}

func (e *export) tryRange(h *handle, in *fuse.LockIn) error {
	if in.Lock.Type == unix.F_UNLCK && e.locks[h.node][in.Owner] == nil {
		return nil
	}
	if in.Lock.Type == unix.F_WRLCK && (!h.writable() || h.node.tree.readOnly) {
		return unix.EBADF
	}
	if _, _, blocked := e.blocker(h.node, in); blocked && in.Lock.Type != unix.F_UNLCK {
		return unix.EAGAIN
	}
	if err := e.guardWAL(h.node, in.Lock); err != nil {
		return err
	}
	defer e.releaseWAL(h.node)
	owner, err := e.ownerFor(h, in.Owner)
	if err != nil {
		return err
	}
	ranges := withRange(owner.ranges, in.Lock)
	more := len(ranges) - len(owner.ranges)
	if e.used.lockRanges.get()+more > maxLockRanges {
		return unix.ENOLCK
	}
	if err := e.setOnHost(h.node, owner.fd, in.Lock); err != nil {
		return err
	}
	owner.ranges, owner.via = ranges, h
	e.used.lockRanges.add(more)
	h.node.locked = true
	return nil
}

func (e *export) setOnHost(n *node, fd int, locks ...fuse.Lock) error {
	for _, l := range locks {
		if e.isReserved(n, l) {
			continue
		}
		if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, hostLock(l)); err != nil {
			return err
		}
	}
	return nil
}

// ownerFor returns the owner's record, with a descriptor as capable as h.
func (e *export) ownerFor(h *handle, id uint64) (*lockOwner, error) {
	n, writable := h.node, h.writable() && !h.node.tree.readOnly
	owner := e.locks[n][id]
	if owner != nil && (owner.writable || !writable) {
		return owner, nil
	}
	need := reading
	if writable {
		need = writing
	}
	fd, err := e.openForLock(n, need)
	if err != nil {
		return nil, err
	}
	if owner == nil {
		owner = &lockOwner{via: h}
		if e.locks[n] == nil {
			e.locks[n] = map[uint64]*lockOwner{}
		}
		e.locks[n][id] = owner
	} else {
		// It has only read locks, which two descriptors can hold at once.
		if err := e.setOnHost(n, fd, owner.ranges...); err != nil {
			e.closeLock(fd)
			return nil, err
		}
		e.closeLock(owner.fd)
	}
	owner.fd, owner.writable = fd, writable
	return owner, nil
}

// dropOwner releases a process's POSIX locks on a file.
func (e *export) dropOwner(n *node, id uint64) {
	owner := e.locks[n][id]
	if owner == nil {
		return
	}
	if delete(e.locks[n], id); len(e.locks[n]) == 0 {
		delete(e.locks, n)
	}
	e.used.lockRanges.add(-len(owner.ranges))
	e.closeLock(owner.fd)
	if owner.writable {
		e.readEvents(&ownChange{node: n, closed: true})
	}
	e.releaseWAL(n)
}

// dropLocks releases what was locked, or is awaited, through a handle.
func (e *export) dropLocks(h *handle) {
	e.waiters.cancel(func(w *lockWaiter) bool { return w.handle == h }, unix.EBADF)
	if h.flock >= 0 {
		e.closeLock(h.flock)
	}
	for id, owner := range e.locks[h.node] {
		if owner.via == h {
			e.dropOwner(h.node, id)
		}
	}
}
