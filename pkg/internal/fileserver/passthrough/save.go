package passthrough

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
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
	detached, err := s.router.DetachedAt()
	if err != nil {
		return err
	}
	t, exports, account := s.outline(owner)
	work := &saving{recent: detached.Add(-lastMoment).UnixNano()}
	for i, e := range exports {
		if err := e.save(&t.Exports[i], work); err != nil {
			return err
		}
	}
	if account != nil {
		t.Account = account.Save()
	}
	return json.NewEncoder(to).Encode(t)
}

// outline returns a table with no nodes, the export for each of its entries, and the mounts' account.
func (s *Server) outline(owner string) (t saved.Table, exports []*export, account *budget.Account) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.LastExport = s.lastExport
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
			t.Exports, exports = append(t.Exports, saved.Export{ID: tree.export.id}), append(exports, tree.export)
		}
		record := &t.Exports[slices.Index(exports, tree.export)]
		record.Trees = append(record.Trees, saved.Tree{ID: id, Mounts: mounts, VirtualPath: tree.virtualPath})
	}
	return t, exports, s.accounts[owner]
}

func (e *export) save(into *saved.Export, work *saving) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.reclaim(nil); e.layer != nil {
		into.Layer = e.layer.Save()
	}
	into.Revision, into.MapsDirect, into.LastID = e.revision, e.mapsDirect, e.lastID
	for _, t := range e.trees {
		if i := slices.IndexFunc(into.Trees, func(record saved.Tree) bool { return record.ID == t.id }); i >= 0 && t.top != nil {
			into.Trees[i].Top = t.top.id
		}
	}
	for _, h := range e.handles {
		// What a lock in a bind mount guards could be changed before the restore.
		var locks []saved.Lock
		for _, in := range h.node.lockState().Held(h.id) {
			locks = append(locks, saved.LockOf(in))
		}
		if len(locks) > 0 && !h.node.tree.key.root {
			return fmt.Errorf("it holds a lock on %s, which is a lock on the host; try again when that is released", quote(h.node.containerPath()))
		}
		into.Handles = append(into.Handles, saved.Handle{ID: h.id, Node: h.node.id, Flags: h.flags, Locks: locks})
	}
	for _, id := range slices.Sorted(maps.Keys(e.nodes)) {
		record, err := e.nodes[id].save(work)
		if err != nil {
			return fmt.Errorf("in %s, %w", quote(e.nodes[id].tree.path), err)
		}
		into.Nodes = append(into.Nodes, record)
		e.trimCache(0)
	}
	return nil
}

func (n *node) save(work *saving) (saved.Node, error) {
	record := saved.Node{ID: n.id, Lookups: n.lookups, Kind: n.kind, Watched: n.watchID != 0, Locked: n.locked, DataCached: n.dataCached}
	for _, name := range slices.Sorted(maps.Keys(n.entries)) {
		entry := saved.Entry{Name: []byte(name)}
		if child := n.entries[name]; child != nil {
			entry.Node = child.id
		}
		record.Entries = append(record.Entries, entry)
	}
	if account := n.payer(); account != nil && account.Holds(n.billed()) {
		record.Charged = new(saved.File(n.billed()))
	}
	st, err := n.stat()
	if err != nil {
		return record, nil // The guest gets ESTALE for it, now and later.
	}
	state := saved.StateOf(&st)
	record.State, record.Stale = &state, state.Ctime >= work.recent
	// A file of an overlay's lower layer keeps its count of links when it is removed.
	removed := st.Nlink == 0 || n.tree.fs == overlay && len(n.links) == 0 && n.handles > 0 && n.writers == 0
	switch {
	case n.kind != unix.S_IFREG:
	case removed && n.tops == 0 && (n.handles > 0 || !n.export.seesOpens()):
		if work.removed += state.Size; work.removed > maxRemovedBytes {
			return record, fmt.Errorf("it has over %d MiB of files open that have been removed; close them, or keep such files on a tmpfs", maxRemovedBytes>>20)
		}
		content, err := n.content()
		if err == nil {
			record.Removed, record.Tree = true, n.tree.id
			record.Content, err = io.ReadAll(io.LimitReader(content, state.Size))
		}
		return record, err
	case len(n.links) == 0 && n.tops == 0 && n.handles > 0:
		return record, errors.New("it has a file open that the host has removed or renamed; close that file")
	case (n.dataCached || n.handles > 0) && state.Size <= maxSummedFile && work.summed+state.Size <= maxSummedBytes:
		record.Sum, work.summed = n.sum(), work.summed+state.Size
	}
	return record, nil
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
