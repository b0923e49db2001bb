package saved

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// ErrDamaged says that no server has written the table.
var ErrDamaged = errors.New("the checkpoint's table of files is damaged")

// Read returns a table of any release in today's form. Each of its names is one path
// component, and each node that it refers to is in it.
func Read(from io.Reader) (t Table, err error) {
	if err := json.NewDecoder(from).Decode(&t); err != nil {
		return t, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	for i := range t.Exports {
		if t.Exports[i].upgrade(); !t.Exports[i].valid() {
			return t, ErrDamaged
		}
	}
	if !t.valid() {
		return t, ErrDamaged
	}
	return t, nil
}

func (a *Account) valid() bool {
	return a.Spent >= 0 && !slices.ContainsFunc(a.Files, func(c Charge) bool { return min(c.Length, c.Blocks, c.Other) < 0 })
}

func (e *Export) upgrade() {
	if e.Trees == nil {
		e.Trees = []Tree{{ID: e.ID, Mounts: e.Mounts, VirtualPath: []string{"top"}, Top: fuse.RootID + 1}}
	}
	for i, h := range e.Handles {
		if h.Writable {
			e.Handles[i].Flags = unix.O_RDWR
		}
	}
}

func (e *Export) valid() bool {
	nodes := map[uint64]bool{}
	for _, n := range e.Nodes {
		nodes[n.ID] = true
	}
	badEntry := func(entry Entry) bool {
		_, err := new(fuse.Body(append(entry.Name, 0))).LastName()
		return err != nil || entry.Node != 0 && !nodes[entry.Node]
	}
	// An export that the guest had not mounted has no nodes.
	badTree := func(t Tree) bool {
		return t.ID == 0 || len(t.Mounts) == 0 || len(t.VirtualPath) == 0 || len(nodes) > 0 && !nodes[t.Top]
	}
	return e.ID != 0 && e.Layer.valid() && len(e.Trees) > 0 && !slices.ContainsFunc(e.Trees, badTree) &&
		!slices.ContainsFunc(e.Nodes, func(n Node) bool { return slices.ContainsFunc(n.Entries, badEntry) })
}

// HasContent tells whether a file's bytes are those that were saved. sum returns its
// checksum, or nil. The node must have a State.
func (n *Node) HasContent(now State, sum func() *uint32) bool {
	switch then := *n.State; {
	case now == then:
		return true
	case n.Kind != unix.S_IFREG || now.Size != then.Size:
		return false
	case n.Sum != nil:
		sum := sum()
		return sum != nil && *sum == *n.Sum
	default:
		// An archive may keep only the seconds.
		return now.Size == 0 || now.Mtime == then.Mtime || now.Mtime == then.Mtime-then.Mtime%int64(time.Second)
	}
}
