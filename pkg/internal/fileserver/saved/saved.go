// Package saved is the form in which a checkpoint holds a guest's shared files: the
// nodes, names and handles that its kernel counts on. Later releases must go on reading it.
package saved

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// Table is what a guest holds of its exports.
type Table struct {
	LastExport fileshare.ExportID `json:"lastExport"`
	// Account is that of the mounts.
	Account
	Exports []Export `json:"exports"`
}

// Account is what has been used of a write budget.
type Account struct {
	Spent int64 `json:"spent,omitempty"`
	// Files has the part of Spent that deleting gives back.
	Files []Charge `json:"files,omitempty"`
}

// File identifies an inode on the host.
type File struct {
	Dev   uint64 `json:"dev"`
	Ino   uint64 `json:"ino"`
	Birth int64  `json:"birth,omitempty"`
}

// Charge is what was paid for a file: the greater of Length and Blocks, and Other.
type Charge struct {
	File
	Length int64 `json:"length,omitempty"`
	Blocks int64 `json:"blocks,omitempty"`
	Other  int64 `json:"other,omitempty"`
}

// Revision says what a guest was told when it mounted an export, and what its
// agent understands. A restored guest keeps the one that it was saved with.
type Revision int

const (
	// FirstRevision has one tree for each export, opens the files of a root without
	// asking, and can neither raise a move's events nor be asked for a write-back.
	FirstRevision Revision = iota
	// SecondRevision does all of that.
	SecondRevision
	// ForecastRevision has a relay that takes forecasts.
	ForecastRevision
	// CurrentRevision is that of a new export.
	CurrentRevision = ForecastRevision
)

// Export is one FUSE mount.
type Export struct {
	ID       fileshare.ExportID `json:"id"`
	Revision Revision           `json:"revision,omitempty"`
	Trees    []Tree             `json:"trees,omitempty"`
	// Mounts is that of the one tree, in a table that has no Trees.
	Mounts     map[string]string `json:"mounts,omitempty"`
	MapsDirect bool              `json:"mapsDirect,omitempty"`
	LastID     uint64            `json:"lastID"`
	Nodes      []Node            `json:"nodes"`
	Handles    []Handle          `json:"handles,omitempty"`
	// Layer is the account of an engine's layer.
	Layer Account `json:"layer,omitzero"`
}

// Tree is one source of an export.
type Tree struct {
	ID fileshare.ExportID `json:"id"`
	// Mounts has the path in the container for each of its names.
	Mounts      map[string]string `json:"mounts"`
	VirtualPath []string          `json:"virtualPath"`
	Top         uint64            `json:"top"`
}

// Path is one of the places where the container has the tree.
func (t *Tree) Path() string { return slices.Min(slices.Collect(maps.Values(t.Mounts))) }

// Node is an inode that the guest knows.
type Node struct {
	ID      uint64 `json:"id"`
	Lookups uint64 `json:"lookups"`
	Kind    uint16 `json:"kind"`
	// State is nil for one that could no longer be reached.
	State   *State  `json:"state,omitempty"`
	Entries []Entry `json:"entries,omitempty"`

	Watched    bool `json:"watched,omitempty"`
	Locked     bool `json:"locked,omitempty"`
	DataCached bool `json:"dataCached,omitempty"`
	// Charged is how its account lists it, if it does.
	Charged *File `json:"charged,omitempty"`
	// Stale says that the host had changed it, and the guest may not have heard.
	Stale bool `json:"stale,omitempty"`
	// Sum is a checksum of a file that the guest may be using.
	Sum *uint32 `json:"sum,omitempty"`
	// Removed says that the file has no name on the host, and Content is all of it.
	Removed bool   `json:"removed,omitempty"`
	Content []byte `json:"content,omitempty"`
	// Tree is the one in which such a file is to be made again.
	Tree fileshare.ExportID `json:"tree,omitempty"`
}

// State tells whether a file has changed.
type State struct {
	Ino   uint64 `json:"ino"`
	Mode  uint16 `json:"mode"`
	UID   uint32 `json:"uid"`
	GID   uint32 `json:"gid"`
	Size  int64  `json:"size"`
	Mtime int64  `json:"mtime"`
	Ctime int64  `json:"ctime"`
}

// StateOf describes a file.
func StateOf(st *unix.Statx_t) State {
	return State{
		Ino: st.Ino, Mode: st.Mode, UID: st.Uid, GID: st.Gid,
		Size: int64(st.Size), Mtime: st.Mtime.Sec*1e9 + int64(st.Mtime.Nsec), Ctime: st.Ctime.Sec*1e9 + int64(st.Ctime.Nsec),
	}
}

// Entry is a name that the guest may have cached. With no Node, it is missing.
type Entry struct {
	Name []byte `json:"name"`
	Node uint64 `json:"node,omitempty"`
}

// Handle is an open file.
type Handle struct {
	ID       uint64 `json:"id"`
	Node     uint64 `json:"node"`
	Writable bool   `json:"writable,omitempty"`
	// Flags are those of the open. A table that lacks them has Writable.
	Flags uint32 `json:"flags,omitempty"`
	// Locks are those that were taken through it, which are all in the root.
	Locks []Lock `json:"locks,omitempty"`
}

// Lock is a flock, or a range of a POSIX lock.
type Lock struct {
	Flock bool   `json:"flock,omitempty"`
	Write bool   `json:"write,omitempty"`
	Owner uint64 `json:"owner,omitempty"`
	PID   uint32 `json:"pid,omitempty"`
	Start int64  `json:"start,omitempty"`
	End   int64  `json:"end,omitempty"`
}

// LockOf is the reverse of [Lock.Request].
func LockOf(in fuse.LockIn) Lock {
	l := in.Lock
	return Lock{Flock: in.Flags&fuse.LockFlock != 0, Write: l.Type == unix.F_WRLCK, Owner: in.Owner, PID: l.PID, Start: l.Start, End: l.End}
}

// Request would take the lock through a handle.
func (l Lock) Request(handle uint64) fuse.LockIn {
	in := fuse.LockIn{Handle: handle, Owner: l.Owner, Lock: fuse.Lock{Start: l.Start, End: l.End, Type: unix.F_RDLCK, PID: l.PID}}
	if l.Write {
		in.Lock.Type = unix.F_WRLCK
	}
	if l.Flock {
		in.Flags = fuse.LockFlock
	}
	return in
}
