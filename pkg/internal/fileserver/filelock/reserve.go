package filelock

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// reservation is a write lock on one byte, which is held on the host for the whole
// guest. The guest's own locks on that byte stay within this package.
type reservation struct {
	fd     int
	offset int64
	// leader is the file whose reservation this one ends with, and follower the reverse.
	leader, follower *File
}

// Reserved reports whether the file has a reservation. It accepts nil.
func (f *File) Reserved() bool { return f != nil && f.reserved != nil }

// isReserved reports whether a lock is one that the host need not hear of.
func (f *File) isReserved(l fuse.Lock) bool { return f.Reserved() && IsByte(l, f.reserved.offset) }

// Reserve keeps all others from a byte, until none of the guest's locks covers it.
func (f *File) Reserve(offset int64) error {
	fd, err := f.host.OpenForLock(true)
	if err != nil {
		return err
	}
	if err := f.setOnHost(fd, fuse.Lock{Type: unix.F_WRLCK, Start: offset, End: offset}); err != nil {
		f.host.CloseForLock(fd, true)
		return err
	}
	f.reserved = &reservation{fd: fd, offset: offset}
	return nil
}

// Extend tries to reserve a byte of one other file, for as long as f's own is.
func (f *File) Extend(other *File, offset int64) {
	if f.reserved.follower == nil && !other.Reserved() && other.Reserve(offset) == nil {
		f.reserved.follower, other.reserved.leader = other, f
	}
}

func (f *File) endUnusedReservation() {
	r := f.reserved
	if r == nil || r.leader != nil {
		return
	}
	for _, o := range f.owners {
		if slices.ContainsFunc(o.ranges, func(l fuse.Lock) bool { return l.Start <= r.offset && r.offset <= l.End }) {
			return
		}
	}
	f.Unreserve()
	r.follower.Unreserve()
}

// Unreserve gives the host the locks that the guest holds on the byte. It accepts nil.
func (f *File) Unreserve() {
	if !f.Reserved() {
		return
	}
	fd := f.reserved.fd
	f.reserved = nil
	// Unlocking first keeps short the time in which nothing is held on the host.
	_ = f.setOnHost(fd, fuse.Lock{Type: unix.F_UNLCK, End: math.MaxInt64})
	for _, o := range f.owners {
		// This fails only if another user of the file has just come by the byte, which
		// SQLite holds for a moment and which guards no data.
		_ = f.setOnHost(o.fd, o.ranges...)
	}
	f.host.CloseForLock(fd, true)
}
