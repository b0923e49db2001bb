package passthrough

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxRemovedBytes bounds the removed files that a table holds, in all.
	maxRemovedBytes = 16 << 20
	// A file gets a checksum if it is no larger than maxSummedFile, until those
	// come to maxSummedBytes. The others are told by size and time alone.
	maxSummedFile  = 64 << 20
	maxSummedBytes = 1 << 30
	// lastMoment covers a change whose event came too late for the guest, on a
	// file system with coarse times.
	lastMoment = 2 * time.Second
)

// saving is the state of one Save.
type saving struct {
	recent          int64
	removed, summed int64
}

// Save writes the table of owner's exports, while the guest is detached.
func (s *Server) Save(owner string, to io.Writer) error {
	b := s.detach.Load()
	switch {
	case b == nil:
		return errors.New("the guest has not detached")
	case b.unanswered.Load():
		return errors.New("a shared file system has yet to answer it; try again")
	}
	t, exports := s.outline(owner)
	work := &saving{recent: b.raised.Add(-lastMoment).UnixNano()}
	for i, e := range exports {
		if err := e.save(&t.Exports[i], work); err != nil {
			return err
		}
	}
	return json.NewEncoder(to).Encode(t)
}

// outline returns a table with no nodes, and the export for each of its entries.
func (s *Server) outline(owner string) (t table, exports []*export) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.LastExport = s.lastExport
	if a := s.accounts[owner]; a != nil {
		a.mu.Lock()
		t.Spent = a.spent
		a.mu.Unlock()
	}
	for _, id := range slices.Sorted(maps.Keys(s.trees)) {
		tree, mounts := s.trees[id], map[string]string{}
		for _, c := range tree.claims {
			if c.owner == owner {
				mounts[c.name] = c.path
			}
		}
		if len(mounts) == 0 {
			continue
		}
		if !slices.Contains(exports, tree.export) {
			t.Exports, exports = append(t.Exports, savedExport{ID: tree.export.id}), append(exports, tree.export)
		}
		saved := &t.Exports[slices.Index(exports, tree.export)]
		saved.Trees = append(saved.Trees, savedTree{ID: id, Mounts: mounts, LobbyPath: tree.lobbyPath})
	}
	return t, exports
}

func (e *export) save(into *savedExport, work *saving) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	into.Revision, into.MapsDirect, into.LastID = e.revision, e.mapsDirect, e.lastID
	for _, t := range e.trees {
		if i := slices.IndexFunc(into.Trees, func(saved savedTree) bool { return saved.ID == t.id }); i >= 0 && t.top != nil {
			into.Trees[i].Top = t.top.id
		}
	}
	for _, h := range e.handles {
		// What a lock in a bind mount guards could be changed before the restore.
		locks := e.locksOf(h)
		if len(locks) > 0 && !h.node.tree.key.root {
			return fmt.Errorf("it holds a lock on %s, which is a lock on the host; try again when that is released", quote(h.node.containerPath()))
		}
		into.Handles = append(into.Handles, savedHandle{ID: h.id, Node: h.node.id, Flags: h.flags, Locks: locks})
	}
	for _, id := range slices.Sorted(maps.Keys(e.nodes)) {
		saved, err := e.nodes[id].save(work)
		if err != nil {
			return fmt.Errorf("in %s, %w", quote(e.nodes[id].tree.path), err)
		}
		into.Nodes = append(into.Nodes, saved)
		e.trimCache(0)
	}
	return nil
}

// locksOf returns the locks that go when the handle does.
func (e *export) locksOf(h *handle) (locks []savedLock) {
	if h.flocked != nil {
		locks = append(locks, savedLock{Flock: true, Write: *h.flocked == unix.F_WRLCK})
	}
	for id, owner := range e.locks[h.node] {
		for _, l := range owner.ranges {
			if owner.via == h {
				locks = append(locks, savedLock{Write: l.Type == unix.F_WRLCK, Owner: id, PID: l.PID, Start: l.Start, End: l.End})
			}
		}
	}
	return locks
}

func (n *node) save(work *saving) (savedNode, error) {
	saved := savedNode{ID: n.id, Lookups: n.lookups, Kind: n.kind, Watched: n.watchID != 0, Locked: n.locked, DataCached: n.dataCached}
	for _, name := range slices.Sorted(maps.Keys(n.entries)) {
		entry := savedEntry{Name: []byte(name)}
		if child := n.entries[name]; child != nil {
			entry.Node = child.id
		}
		saved.Entries = append(saved.Entries, entry)
	}
	st, err := n.stat()
	if err != nil {
		return saved, nil // The guest gets ESTALE for it, now and later.
	}
	state := stateOf(&st)
	saved.State, saved.Stale = &state, state.Ctime >= work.recent
	// A file of an overlay's lower layer keeps its count of links when it is removed.
	removed := st.Nlink == 0 || n.tree.fs == overlay && len(n.links) == 0 && n.handles > 0 && n.writers == 0
	switch {
	case n.kind != unix.S_IFREG:
	case removed && n.tops == 0 && (n.handles > 0 || !n.export.seesOpens()):
		if work.removed += state.Size; work.removed > maxRemovedBytes {
			return saved, fmt.Errorf("it has over %d MiB of files open that have been removed; close them, or keep such files on a tmpfs", maxRemovedBytes>>20)
		}
		content, err := n.content()
		if err == nil {
			saved.Removed, saved.Tree = true, n.tree.id
			saved.Content, err = io.ReadAll(io.LimitReader(content, state.Size))
		}
		return saved, err
	case len(n.links) == 0 && n.tops == 0 && n.handles > 0:
		return saved, errors.New("it has a file open whose name the host has taken away; close that file")
	case (n.dataCached || n.handles > 0) && state.Size <= maxSummedFile && work.summed+state.Size <= maxSummedBytes:
		saved.Sum, work.summed = n.sum(), work.summed+state.Size
	}
	return saved, nil
}
