package passthrough

import (
	"hash/crc32"
	"io"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// table is what a guest holds of its exports. In JSON it is a part of a
// checkpoint, which later releases must go on reading.
type table struct {
	LastExport fileshare.ExportID `json:"lastExport"`
	// Spent is how much of the write budget is gone.
	Spent   int64         `json:"spent,omitempty"`
	Exports []savedExport `json:"exports"`
}

// revision says what a guest was told when it mounted an export, and what its
// agent understands. A restored guest keeps the one that it was saved with.
type revision int

const (
	// firstRevision has one tree for each export, opens the files of a root without
	// asking, and can neither raise a move's events nor be asked for a write-back.
	firstRevision revision = iota
	currentRevision
)

type savedExport struct {
	ID       fileshare.ExportID `json:"id"`
	Revision revision           `json:"revision,omitempty"`
	Trees    []savedTree        `json:"trees,omitempty"`
	// Mounts is that of the one tree, in a table that has no Trees.
	Mounts     map[string]string `json:"mounts,omitempty"`
	MapsDirect bool              `json:"mapsDirect,omitempty"`
	LastID     uint64            `json:"lastID"`
	Nodes      []savedNode       `json:"nodes"`
	Handles    []savedHandle     `json:"handles,omitempty"`
}

type savedTree struct {
	ID fileshare.ExportID `json:"id"`
	// Mounts has the path in the container for each of its names.
	Mounts    map[string]string `json:"mounts"`
	LobbyPath []string          `json:"lobbyPath"`
	Top       uint64            `json:"top"`
}

// path is one of the places where the container has the tree.
func (t *savedTree) path() string { return slices.Min(slices.Collect(maps.Values(t.Mounts))) }

type savedNode struct {
	ID      uint64 `json:"id"`
	Lookups uint64 `json:"lookups"`
	Kind    uint16 `json:"kind"`
	// State is nil for one that could no longer be reached.
	State   *savedState  `json:"state,omitempty"`
	Entries []savedEntry `json:"entries,omitempty"`

	Watched    bool `json:"watched,omitempty"`
	Locked     bool `json:"locked,omitempty"`
	DataCached bool `json:"dataCached,omitempty"`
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

type savedState struct {
	Ino   uint64 `json:"ino"`
	Mode  uint16 `json:"mode"`
	UID   uint32 `json:"uid"`
	GID   uint32 `json:"gid"`
	Size  int64  `json:"size"`
	Mtime int64  `json:"mtime"`
	Ctime int64  `json:"ctime"`
}

func stateOf(st *unix.Statx_t) savedState {
	return savedState{
		Ino: st.Ino, Mode: st.Mode, UID: st.Uid, GID: st.Gid,
		Size: int64(st.Size), Mtime: nanoseconds(st.Mtime), Ctime: nanoseconds(st.Ctime),
	}
}

// savedEntry is a name that the guest may have cached. With no Node, it is missing.
type savedEntry struct {
	Name []byte `json:"name"`
	Node uint64 `json:"node,omitempty"`
}

type savedHandle struct {
	ID       uint64 `json:"id"`
	Node     uint64 `json:"node"`
	Writable bool   `json:"writable,omitempty"`
	// Flags are those of the open. A table that lacks them has Writable.
	Flags uint32 `json:"flags,omitempty"`
	// Locks are those that were taken through it, which are all in the root.
	Locks []savedLock `json:"locks,omitempty"`
}

type savedLock struct {
	Flock bool   `json:"flock,omitempty"`
	Write bool   `json:"write,omitempty"`
	Owner uint64 `json:"owner,omitempty"`
	PID   uint32 `json:"pid,omitempty"`
	Start int64  `json:"start,omitempty"`
	End   int64  `json:"end,omitempty"`
}

func (l savedLock) request() *fuse.LockIn {
	in := &fuse.LockIn{Owner: l.Owner, Lock: fuse.Lock{Start: l.Start, End: l.End, Type: unix.F_RDLCK, PID: l.PID}}
	if l.Write {
		in.Lock.Type = unix.F_WRLCK
	}
	if l.Flock {
		in.Flags = fuse.LockFlock
	}
	return in
}

// content reads the node from its start.
func (n *node) content() (io.Reader, error) {
	fd, err := n.descriptor(reading)
	return &contentReader{fd: fd}, err
}

type contentReader struct {
	fd     int
	offset int64
}

func (r *contentReader) Read(buffer []byte) (int, error) {
	n, err := unix.Pread(r.fd, buffer, r.offset)
	if err != nil {
		return 0, err
	}
	if r.offset += int64(n); n == 0 {
		return 0, io.EOF
	}
	return n, nil
}

// sum returns nil for a file that cannot be read.
func (n *node) sum() *uint32 {
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	content, err := n.content()
	if err == nil {
		_, err = io.Copy(sum, content)
	}
	if err != nil {
		return nil
	}
	return new(sum.Sum32())
}
