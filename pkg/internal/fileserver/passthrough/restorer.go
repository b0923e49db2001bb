package passthrough

import (
	"crypto/rand"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// restorer looks one export's saved nodes up again. They may be other inodes now,
// as after a reboot or in a copy, so each is taken for whatever has its name.
type restorer struct {
	*export
	records map[uint64]*saved.Node
	// points holds the container's mount points, and the directories above them.
	points map[string]bool
	// paths has, by id, where the container had each node that had a name.
	paths      map[uint64]string
	mismatches []mismatch
}

func (e *export) restore(from *saved.Export, points map[string]bool) ([]mismatch, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.queue.Wake()
	if len(from.Nodes) == 0 {
		return nil, nil
	}
	s := &restorer{export: e, records: map[uint64]*saved.Node{}, points: points, paths: map[uint64]string{}}
	for i := range from.Nodes {
		s.records[from.Nodes[i].ID] = &from.Nodes[i]
	}
	if e.used.nodes.get()+len(s.records) > e.limits.Nodes+MaxExports {
		return nil, saved.ErrDamaged
	}
	e.revision, e.mapsDirect, e.lastID = from.Revision, from.MapsDirect, max(e.lastID, from.LastID)
	if e.layer != nil && !e.counted {
		e.layer.Load(from.Layer)
	}
	if err := s.walk(from.Trees); err != nil {
		return nil, err
	}
	for _, record := range from.Nodes {
		if e.nodes[record.ID] == nil {
			s.keepLost(&record)
		}
	}
	s.moveCharges(from.Nodes)
	if err := s.reopen(from.Handles); err != nil {
		return nil, err
	}
	if len(s.mismatches) > 0 {
		e.notices = fileshare.Frame{Kind: fileshare.KindPrune, Export: e.id}.Append(e.notices)
	}
	return s.mismatches, nil
}

// moveCharges lists what was paid under the inodes that the files are now. All are taken
// out first, since one may have another's old number.
func (s *restorer) moveCharges(records []saved.Node) {
	paid := map[*node]budget.Usage{}
	for _, record := range records {
		if n := s.nodes[record.ID]; n.payer() != nil && record.Charged != nil && n.ino != 0 && !s.counted {
			paid[n] = n.payer().Free(budget.File(*record.Charged))
		}
	}
	for _, record := range records {
		n := s.nodes[record.ID]
		if record.Removed {
			if st, err := n.stat(); err == nil {
				n.chargeNew(&st)
			}
		} else if usage, ok := paid[n]; ok {
			n.payer().Add(n.billed(), usage)
		}
	}
}

// findTops connects the export, and returns the ids of its tops.
func (s *restorer) findTops(trees []saved.Tree) (ids []uint64, err error) {
	tops := map[fileshare.ExportID]uint64{}
	for _, t := range trees {
		tops[t.ID] = t.Top
	}
	if err := s.connect(tops); err != nil {
		return nil, err
	}
	for _, t := range s.trees {
		switch first := t.top.topOf(); {
		case t.top.id != tops[t.id]:
			return nil, saved.ErrDamaged
		case t.key.top.kind != s.records[t.top.id].Kind:
			return nil, fmt.Errorf("the source of %s is another kind of file than it was", quote(t.path))
		case t.key.top != first.key.top:
			return nil, errOneSource(first.path, t.path)
		case t == first:
			s.paths[t.top.id], ids = t.path, append(ids, t.top.id)
			s.compare(t.top)
		}
	}
	return ids, nil
}

// walk goes through the saved names from the tops down.
func (s *restorer) walk(trees []saved.Tree) error {
	queue, err := s.findTops(trees)
	if err != nil {
		return err
	}
	for ; len(queue) > 0; queue = queue[1:] {
		dir := s.nodes[queue[0]]
		for _, entry := range s.records[queue[0]].Entries {
			name := string(entry.Name)
			if _, seen := s.paths[entry.Node]; !seen && entry.Node != 0 {
				s.paths[entry.Node], queue = path.Join(s.paths[queue[0]], name), append(queue, entry.Node)
			}
			if dir == nil {
				continue // Only the paths are wanted, for the messages.
			}
			if err := s.look(place{dir, name}, entry.Node); err != nil {
				return err
			}
			s.trimCache(0)
		}
	}
	return nil
}

// look checks what the guest may have cached at a place: a node, or with zero none.
func (s *restorer) look(p place, id uint64) error {
	var holds bool
	if id == 0 {
		_, err := p.stat()
		if holds = errors.Is(err, unix.ENOENT) && p.dir.watchID != 0; holds {
			p.set(nil)
		}
	} else if holds = s.bind(p, id); !holds && s.nodes[id] != nil && s.nodes[id].tops > 0 && s.nodes[id].kind == unix.S_IFDIR {
		return errOneSource(path.Join(s.paths[p.dir.id], p.name), s.paths[id])
	} else if !holds && s.points[s.paths[id]] {
		// The guest's kernel would detach the mount when it found the name gone.
		if err := s.makeMountPoint(p, s.records[id].Kind); err != nil {
			return fmt.Errorf("the mount point %s is not there as it was, and cannot be made: %w", quote(s.paths[id]), err)
		}
		holds = s.bind(p, id)
	}
	if !holds || p.dir.watchID == 0 {
		p.expire()
		s.outdate()
	}
	return nil
}

// bind makes what is at p the saved node, if it can be that.
func (s *restorer) bind(p place, id uint64) bool {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return false
	}
	fd, err := openPath(dir, p.name)
	if err != nil {
		return false
	}
	st, err := statAt(fd, "")
	if n := s.nodes[id]; n != nil || err != nil || st.Mode&unix.S_IFMT != s.records[id].Kind {
		closeFD(fd)
		// This is a further link.
		if holds := err == nil && n != nil && n.identity == s.identify(&st); !holds {
			return false
		}
		p.set(n)
		n.follow(p)
		return true
	}
	n := s.newNode(id, p.dir.tree, &st)
	n.system = p.isSystem()
	n.adopt(fd, pathOnly)
	p.set(n)
	if s.records[id].Watched || n.kind == unix.S_IFDIR || st.Nlink > 1 || n.cover {
		n.watch()
	}
	s.compare(n)
	return true
}

func (s *restorer) makeMountPoint(p place, kind uint16) error {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return err
	}
	if kind == unix.S_IFDIR {
		err = unix.Mkdirat(dir, p.name, 0o755)
	} else {
		err = unix.Mknodat(dir, p.name, unix.S_IFREG|0o644, 0)
	}
	if err == nil {
		s.created(p, nil)
	}
	return err
}

// compare has the guest drop what it has cached of a node that is not as it was.
// The node is being watched by now, so no later change is missed.
func (s *restorer) compare(n *node) {
	record := s.records[n.id]
	n.lookups, n.locked, n.attrsCached, n.dataCached = record.Lookups, record.Locked, true, record.DataCached
	n.introduced -= time.Hour // The guest set its inode up long ago.
	st, err := n.stat()
	if err == nil {
		n.record(&st)
	}
	now, then := saved.StateOf(&st), record.State
	if then != nil && now == *then && !record.Stale && n.watched() {
		return
	}
	same := then != nil && err == nil && record.HasContent(now, n.sum)
	if then == nil || record.Stale || now.Mode != then.Mode || now.UID != then.UID || now.GID != then.GID || !same && n.kind == unix.S_IFLNK {
		s.outdate()
	}
	n.invalidate(!same || record.Stale || !n.watched())
	if then != nil && !same && n.kind == unix.S_IFREG && (n.tops > 0 || !s.points[s.paths[n.id]]) {
		s.mismatches = append(s.mismatches, mismatch{node: n, path: s.paths[n.id]})
	}
}

func (s *restorer) treeOf(record *saved.Node) *tree {
	return s.trees[max(slices.IndexFunc(s.trees, func(t *tree) bool { return t.id == record.Tree }), 0)]
}

// keepLost makes a node for one that no name leads to, since the guest still counts on it.
func (s *restorer) keepLost(record *saved.Node) {
	if record.Removed && s.remake(record) == nil {
		return
	}
	n := &node{identity: identity{kind: record.Kind}, export: s.export, tree: s.treeOf(record), id: record.ID, lookups: record.Lookups}
	s.nodes[n.id] = n
	s.used.nodes.add(1)
	n.attrsCached, n.dataCached = true, record.DataCached
	name, hadName := s.paths[n.id]
	if hadName {
		n.invalidate(true)
		s.mismatches = append(s.mismatches, mismatch{node: n, path: name, missing: true})
	} else if record.Removed {
		s.mismatches = append(s.mismatches, mismatch{node: n, path: path.Join(n.tree.path, "(a removed file)"), missing: true})
	}
}

// remake gives back a file that was open with no name. Not every file system
// can make one so, and it has a name for a moment.
func (s *restorer) remake(record *saved.Node) error {
	top, name := s.treeOf(record).top, ".csbx-"+rand.Text()
	dir, err := top.descriptor(pathOnly)
	if err != nil || record.State == nil {
		return saved.ErrDamaged
	}
	fd, err := unix.Openat(dir, name, unix.O_CREAT|unix.O_EXCL|unix.O_RDWR|unix.O_CLOEXEC, uint32(record.State.Mode&0o777))
	if err != nil {
		return err
	}
	err = errors.Join(unix.Unlinkat(dir, name, 0), unix.Fchownat(fd, "", int(record.State.UID), int(record.State.GID), unix.AT_EMPTY_PATH))
	for rest, n := record.Content, 0; err == nil && len(rest) > 0; rest = rest[max(n, 0):] {
		n, err = unix.Write(fd, rest)
	}
	st, statErr := statAt(fd, "")
	if err := errors.Join(err, statErr); err != nil {
		closeFD(fd)
		return err
	}
	n := s.newNode(record.ID, top.tree, &st)
	n.lookups, n.attrsCached, n.dataCached = record.Lookups, true, record.DataCached
	n.adopt(fd, writing)
	return nil
}

// reopen gives the guest's open files their handles and locks back.
func (s *restorer) reopen(handles []saved.Handle) error {
	for _, record := range handles {
		n := s.nodes[record.Node]
		if n == nil || s.handles[record.ID] != nil {
			return saved.ErrDamaged
		}
		if err := s.roomForHandle(); err != nil {
			return fmt.Errorf("open %s again: %w", quote(s.paths[n.id]), err)
		}
		// If this fails, the node is in doubt.
		_, _ = n.descriptor(pathOnly)
		h := &handle{id: record.ID, node: n, flags: record.Flags}
		s.addHandle(h)
		for _, lock := range record.Locks {
			if err := h.tryLock(lock.Request(h.id)); errors.Is(err, unix.EAGAIN) {
				return fmt.Errorf("the saved container holds a lock on %s, and another has that now; give each its own copy of the root", quote(s.paths[n.id]))
			} else if err != nil {
				return fmt.Errorf("lock %s again: %w", quote(s.paths[n.id]), err)
			}
		}
	}
	return nil
}
