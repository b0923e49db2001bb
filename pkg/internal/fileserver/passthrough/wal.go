package passthrough

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/filelock"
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

// guardWAL precedes a lock on n. It fails with EAGAIN for one that would make the
// guest a user of a database that has others.
func (n *node) guardWAL(l fuse.Lock) error {
	var p place
	switch {
	case len(n.links) > 0:
		p = n.lastPlace()
	case n.tops > 0:
		p.name = n.topOf().key.source // It is mounted by itself, with no directory.
	}
	database, isIndex := strings.CutSuffix(p.name, indexSuffix)
	switch {
	case isIndex && filelock.IsByte(l, indexInUseByte):
		return n.reserveIndex(place{p.dir, database})
	case isIndex && n.locks.Reserved():
		n.reserveDatabase(place{p.dir, database})
	case l.Type == unix.F_RDLCK && filelock.IsByte(l, pendingByte) && !n.locks.Reserved() && p.dir != nil:
		// SQLite tries the index's lock for ten seconds, and then reports a fault of
		// its protocol. At this one it reports that the database is locked.
		index, _, err := n.export.find(place{p.dir, p.name + indexSuffix})
		if err != nil {
			return nil
		}
		defer index.collect()
		if !index.locks.Reserved() && index.isLockedOutside(indexInUseByte) {
			return n.refuseWAL(p)
		}
	}
	return nil
}

func (n *node) reserveIndex(database place) error {
	if n.locks.Reserved() {
		return nil
	}
	if n.tree.readOnly {
		// Nothing could keep a writer out, so the reader must keep its own index.
		return n.refuseWAL(database)
	}
	if err := n.locks.Reserve(indexInUseByte); errors.Is(err, unix.EAGAIN) {
		return n.refuseWAL(database)
	} else if err != nil {
		return err
	}
	n.invalidate(true) // The last user's stores raised no event.
	n.reserveDatabase(database)
	n.export.server.note(fmt.Sprintf("%s is an SQLite database in WAL mode, whose users share memory: while this sandbox has it open, "+
		"it is locked for the host and other containers", database.describe()))
	return nil
}

// reserveDatabase gives others the plainer error. It is tried at each lock on the
// index n, since it fails while one of them is about to begin.
func (n *node) reserveDatabase(p place) {
	if p.dir != nil && p.dir.entries[p.name] != nil {
		n.locks.Extend(p.dir.entries[p.name].lockState(), pendingByte)
	}
}

func (n *node) isLockedOutside(offset int64) bool {
	fd, err := n.descriptor(reading)
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	return err == nil && unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}

func (n *node) refuseWAL(database place) error {
	n.export.server.note(fmt.Sprintf("%s is locked for this sandbox: it is an SQLite database in WAL mode that the host or another container has open, "+
		"and the memory that its users share cannot cross a VM's boundary; use journal_mode=DELETE, or one sandbox", database.describe()))
	return unix.EAGAIN
}
