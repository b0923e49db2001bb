// Package filelock holds a guest's flock and POSIX locks on the host, where they
// conflict with those of the host's processes and of other guests. Nothing here waits.
package filelock

import (
	"math"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// maxRanges bounds the locked ranges of a guest.
const maxRanges = 1 << 14

// Host opens and closes descriptors of one file. Each must be an open file
// description of its own, since that is what holds a lock.
type Host interface {
	OpenForLock(write bool) (fd int, err error)
	CloseForLock(fd int, write bool)
}

// File has the guest's locks on one file.
type File struct {
	host Host
	// ranges counts those of all the guest's files.
	ranges *atomic.Int64
	owners map[uint64]*owner
	// flocks are by handle.
	flocks   map[uint64]*flock
	reserved *reservation
}

// owner holds one guest process's POSIX locks. They are locks of an open file
// description on the host, which conflict with each other and with the POSIX
// locks of host processes.
type owner struct {
	fd       int
	writable bool
	// via is the handle last used. Its release drops the locks if no flush has.
	via    uint64
	ranges []fuse.Lock
}

type flock struct {
	fd   int
	kind uint32
}

// New returns a file with no locks. All files of a guest share one count of ranges.
func New(host Host, ranges *atomic.Int64) *File {
	return &File{host: host, ranges: ranges, owners: map[uint64]*owner{}, flocks: map[uint64]*flock{}}
}

// Query returns a lock that stands in the way of in, or one of the type F_UNLCK.
// fd is a descriptor of the file that holds no lock.
func (f *File) Query(in *fuse.LockIn, fd int) (fuse.Lock, error) {
	if _, held, ok := f.blocker(in); ok {
		return held, nil
	}
	if f.isReserved(in.Lock) {
		return fuse.Lock{Type: unix.F_UNLCK}, nil
	}
	if o := f.owners[in.Owner]; o != nil {
		fd = o.fd
	}
	host := hostLock(in.Lock)
	err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, host)
	// The holder is outside the guest, so it has no pid there.
	held := fuse.Lock{Type: uint32(host.Type), Start: host.Start, End: math.MaxInt64}
	if host.Len > 0 {
		held.End = host.Start + host.Len - 1
	}
	return held, err
}

// blocker returns a lock within the guest that stands in the way of in.
func (f *File) blocker(in *fuse.LockIn) (owner uint64, held fuse.Lock, ok bool) {
	for id, other := range f.owners {
		for _, held := range other.ranges {
			if id != in.Owner && conflicts(held, in.Lock) {
				return id, held, true
			}
		}
	}
	return 0, fuse.Lock{}, false
}

// Flock sets or clears the flock of a handle. It fails with EAGAIN in place of waiting.
func (f *File) Flock(handle uint64, kind uint32) error {
	l := f.flocks[handle]
	if l == nil {
		fd, err := f.host.OpenForLock(false)
		if err != nil {
			return err
		}
		l = &flock{fd: fd}
		f.flocks[handle] = l
	}
	how := [...]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[kind]
	err := unix.Flock(l.fd, how|unix.LOCK_NB)
	if l.kind = kind; err != nil {
		l.kind = unix.F_UNLCK // A conversion that fails has given the old lock up.
	}
	return err
}

// SetRange sets or clears a POSIX lock, through a handle that may be writable. It
// fails with EAGAIN in place of waiting. admit is asked about a lock that nothing
// in the guest blocks, and may call [File.Reserve].
func (f *File) SetRange(in *fuse.LockIn, writable bool, admit func(fuse.Lock) error) error {
	defer f.endUnusedReservation()
	switch _, _, blocked := f.blocker(in); {
	case in.Lock.Type == unix.F_UNLCK:
		if f.owners[in.Owner] == nil {
			return nil
		}
	case in.Lock.Type == unix.F_WRLCK && !writable:
		return unix.EBADF
	case blocked:
		return unix.EAGAIN
	default:
		if err := admit(in.Lock); err != nil {
			return err
		}
	}
	o, err := f.ownerFor(in, writable)
	if err != nil {
		return err
	}
	ranges := withRange(o.ranges, in.Lock)
	more := int64(len(ranges) - len(o.ranges))
	if f.ranges.Load()+more > maxRanges {
		return unix.ENOLCK
	}
	if err := f.setOnHost(o.fd, in.Lock); err != nil {
		return err
	}
	o.ranges, o.via = ranges, in.Handle
	f.ranges.Add(more)
	return nil
}

func (f *File) setOnHost(fd int, locks ...fuse.Lock) error {
	for _, l := range locks {
		if f.isReserved(l) {
			continue
		}
		if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, hostLock(l)); err != nil {
			return err
		}
	}
	return nil
}

// ownerFor returns the owner's record, with a descriptor as capable as the handle.
func (f *File) ownerFor(in *fuse.LockIn, writable bool) (*owner, error) {
	o := f.owners[in.Owner]
	if o != nil && (o.writable || !writable) {
		return o, nil
	}
	fd, err := f.host.OpenForLock(writable)
	if err != nil {
		return nil, err
	}
	if o == nil {
		o = &owner{via: in.Handle}
		f.owners[in.Owner] = o
	} else {
		// It has only read locks, which two descriptors can hold at once.
		if err := f.setOnHost(fd, o.ranges...); err != nil {
			f.host.CloseForLock(fd, writable)
			return nil, err
		}
		f.host.CloseForLock(o.fd, o.writable)
	}
	o.fd, o.writable = fd, writable
	return o, nil
}

// DropOwner releases a process's POSIX locks.
func (f *File) DropOwner(id uint64) {
	if o := f.owners[id]; o != nil {
		delete(f.owners, id)
		f.ranges.Add(-int64(len(o.ranges)))
		f.host.CloseForLock(o.fd, o.writable)
		f.endUnusedReservation()
	}
}

// DropHandle releases what was locked through a handle.
func (f *File) DropHandle(handle uint64) {
	if l := f.flocks[handle]; l != nil {
		delete(f.flocks, handle)
		f.host.CloseForLock(l.fd, false)
	}
	for id, o := range f.owners {
		if o.via == handle {
			f.DropOwner(id)
		}
	}
}

// Held returns the requests that would take again what DropHandle would release.
func (f *File) Held(handle uint64) (requests []fuse.LockIn) {
	if l := f.flocks[handle]; l != nil && l.kind != unix.F_UNLCK {
		requests = append(requests, fuse.LockIn{Handle: handle, Lock: fuse.Lock{Type: l.kind}, Flags: fuse.LockFlock})
	}
	for id, o := range f.owners {
		for _, l := range o.ranges {
			if o.via == handle {
				requests = append(requests, fuse.LockIn{Handle: handle, Owner: id, Lock: l})
			}
		}
	}
	return requests
}
