package passthrough

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The users of an SQLite database in WAL mode keep its index in a shared mapping.
// Two kernels have a copy each, and would overwrite each other's commits. So one
// sandbox at a time, or the host, has such a database, and the others find it locked.
// The bytes are those of https://sqlite.org/walformat.html and lockingv3.html.
const (
	indexSuffix = "-shm"
	// Each user of the index holds a lock on this byte of it.
	indexInUseByte = 128
	// Each takes a read lock on this byte of the database before it begins to read.
	pendingByte = 1 << 30
)

// reservation is a write lock on one byte, which the server holds on the host for
// the whole guest. The guest's own locks on that byte stay within the server.
type reservation struct {
	fd     int
	offset int64
	// database is set in that of an index, once the database has one as well.
	database *node
}

func isByte(l fuse.Lock, offset int64) bool { return l.Start == offset && l.End == offset }

// isReserved reports whether a lock is one that the host need not hear of.
func (e *export) isReserved(n *node, l fuse.Lock) bool {
	r := e.reserved[n]
	return r != nil && isByte(l, r.offset)
}

// guardWAL precedes a lock on n. It fails with EAGAIN for one that would make the
// guest a user of a database that has others.
func (e *export) guardWAL(n *node, l fuse.Lock) error {
	var p place
	switch {
	case l.Type == unix.F_UNLCK:
		return nil
	case len(n.links) > 0:
		p = n.links[len(n.links)-1]
	case n.tops > 0:
		p.name = n.topOf().key.source // It is mounted by itself, with no directory.
	}
	database, isIndex := strings.CutSuffix(p.name, indexSuffix)
	switch {
	case isIndex && isByte(l, indexInUseByte):
		return e.reserveIndex(n, place{p.dir, database})
	case isIndex && e.reserved[n] != nil:
		e.reserveDatabase(n, place{p.dir, database})
	case l.Type == unix.F_RDLCK && isByte(l, pendingByte) && e.reserved[n] == nil && p.dir != nil:
		// SQLite tries the index's lock for ten seconds, and then reports a fault of
		// its protocol. At this one it reports that the database is locked.
		index, _, err := e.find(place{p.dir, p.name + indexSuffix})
		if err != nil {
			return nil
		}
		defer index.collect()
		if e.reserved[index] == nil && index.isLockedOutside(indexInUseByte) {
			return e.refuseWAL(p)
		}
	}
	return nil
}

func (e *export) reserveIndex(index *node, database place) error {
	if e.reserved[index] != nil {
		return nil
	}
	if index.tree.readOnly {
		// Nothing could keep a writer out, so the reader must keep its own index.
		return e.refuseWAL(database)
	}
	if err := e.reserve(index, indexInUseByte); errors.Is(err, unix.EAGAIN) {
		return e.refuseWAL(database)
	} else if err != nil {
		return err
	}
	index.invalidate(true) // The last user's stores raised no event.
	e.reserveDatabase(index, database)
	e.server.note(fmt.Sprintf("%s is an SQLite database in WAL mode, whose users share memory: while this sandbox has it open, "+
		"it is locked for the host and other containers", database.describe()))
	return nil
}

// reserveDatabase gives others the plainer error. It is tried at each lock on the
// index, since it fails while one of them is about to begin.
func (e *export) reserveDatabase(index *node, p place) {
	if p.dir == nil {
		return
	}
	r, database := e.reserved[index], p.dir.entries[p.name]
	if r.database == nil && database != nil && e.reserved[database] == nil && e.reserve(database, pendingByte) == nil {
		r.database = database
	}
}

func (e *export) reserve(n *node, offset int64) error {
	fd, err := e.openForLock(n, writing)
	if err != nil {
		return err
	}
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}); err != nil {
		closeFD(fd)
		e.used.descriptors.add(-1)
		e.readEvents(&ownChange{node: n, closed: true})
		return err
	}
	e.reserved[n] = &reservation{fd: fd, offset: offset}
	return nil
}

// releaseWAL follows a release of locks on n, and ends the reservations if the
// guest's last user of an index has left.
func (e *export) releaseWAL(n *node) {
	r := e.reserved[n]
	if r == nil || r.offset != indexInUseByte {
		return
	}
	for _, owner := range e.locks[n] {
		if slices.ContainsFunc(owner.ranges, func(l fuse.Lock) bool { return l.Start <= r.offset && r.offset <= l.End }) {
			return
		}
	}
	e.unreserve(n)
	e.unreserve(r.database)
}

// unreserve gives the host the locks that the guest holds on the byte. n may be nil.
func (e *export) unreserve(n *node) {
	r := e.reserved[n]
	if r == nil {
		return
	}
	delete(e.reserved, n)
	e.closeLock(r.fd)
	for _, owner := range e.locks[n] {
		// This fails only if another user of the database has just come by the byte,
		// which it holds for a moment and which guards no data.
		_ = e.setOnHost(n, owner.fd, owner.ranges...)
	}
	e.readEvents(&ownChange{node: n, closed: true})
}

func (n *node) isLockedOutside(offset int64) bool {
	fd, err := n.descriptor(reading)
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	return err == nil && unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}

func (e *export) refuseWAL(database place) error {
	e.server.note(fmt.Sprintf("%s is locked for this sandbox: it is an SQLite database in WAL mode that the host or another container has open, "+
		"and the memory that its users share cannot cross a VM's boundary; use journal_mode=DELETE, or one sandbox", database.describe()))
	return unix.EAGAIN
}
