package passthrough

import (
	"crypto/rand"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// search looks one export's saved nodes up again. They may be other inodes now,
// as after a reboot or in a copy, so each is taken for whatever has its name.
type search struct {
	*export
	saved map[uint64]*savedNode
	// points holds the container's mount points, and the folders above them.
	points map[string]bool
	// paths has, by id, where the container had each node that had a name.
	paths  map[uint64]string
	doubts []doubt
}

func (e *export) restore(from *savedExport, points map[string]bool) ([]doubt, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.interrupt()
	if len(from.Nodes) == 0 {
		return nil, nil
	}
	s := &search{export: e, saved: map[uint64]*savedNode{}, points: points, paths: map[uint64]string{}}
	for i := range from.Nodes {
		s.saved[from.Nodes[i].ID] = &from.Nodes[i]
	}
	if e.used.nodes.get()+len(s.saved) > e.limits.Nodes+MaxExports {
		return nil, errBadTable
	}
	e.revision, e.mapsDirect, e.lastID = from.Revision, from.MapsDirect, max(e.lastID, from.LastID)
	if err := s.walk(from.Trees); err != nil {
		return nil, err
	}
	for _, saved := range from.Nodes {
		if e.nodes[saved.ID] == nil {
			s.keepLost(&saved)
		}
	}
	if err := s.reopen(from.Handles); err != nil {
		return nil, err
	}
	if len(s.doubts) > 0 {
		e.notices = fileshare.Frame{Kind: fileshare.KindPrune, Export: e.id}.Append(e.notices)
	}
	return s.doubts, nil
}

// findTops connects the export, and returns the ids of its tops.
func (s *search) findTops(trees []savedTree) (ids []uint64, err error) {
	tops := map[fileshare.ExportID]uint64{}
	for _, t := range trees {
		if s.saved[t.Top] == nil {
			return nil, errBadTable
		}
		tops[t.ID] = t.Top
	}
	if err := s.connect(tops); err != nil {
		return nil, err
	}
	for _, t := range s.trees {
		switch first := t.top.topOf(); {
		case t.top.id != tops[t.id]:
			return nil, errBadTable
		case t.key.top.kind != s.saved[t.top.id].Kind:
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
func (s *search) walk(trees []savedTree) error {
	queue, err := s.findTops(trees)
	if err != nil {
		return err
	}
	for ; len(queue) > 0; queue = queue[1:] {
		dir := s.nodes[queue[0]]
		for _, entry := range s.saved[queue[0]].Entries {
			name, err := new(fuse.Body(append(entry.Name, 0))).LastName()
			if err != nil || entry.Node != 0 && s.saved[entry.Node] == nil {
				return errBadTable
			}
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
func (s *search) look(p place, id uint64) error {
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
		if err := s.makeMountPoint(p, s.saved[id].Kind); err != nil {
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
func (s *search) bind(p place, id uint64) bool {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return false
	}
	fd, err := openPath(dir, p.name)
	if err != nil {
		return false
	}
	st, err := statAt(fd, "")
	if n := s.nodes[id]; n != nil || err != nil || st.Mode&unix.S_IFMT != s.saved[id].Kind {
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
	if s.saved[id].Watched || n.kind == unix.S_IFDIR || st.Nlink > 1 || n.cover {
		n.watch()
	}
	s.compare(n)
	return true
}

func (s *search) makeMountPoint(p place, kind uint16) error {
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
func (s *search) compare(n *node) {
	saved := s.saved[n.id]
	n.lookups, n.locked, n.attrsCached, n.dataCached = saved.Lookups, saved.Locked, true, saved.DataCached
	n.introduced -= time.Hour // The guest set its inode up long ago.
	st, err := n.stat()
	if err == nil {
		n.record(&st)
	}
	now, then := stateOf(&st), saved.State
	if then != nil && now == *then && !saved.Stale && n.watched() {
		return
	}
	same := then != nil && err == nil && n.hasContent(saved, now)
	if then == nil || saved.Stale || now.Mode != then.Mode || now.UID != then.UID || now.GID != then.GID || !same && n.kind == unix.S_IFLNK {
		s.outdate()
	}
	n.invalidate(!same || saved.Stale || !n.watched())
	if then != nil && !same && n.kind == unix.S_IFREG && (n.tops > 0 || !s.points[s.paths[n.id]]) {
		s.doubts = append(s.doubts, doubt{node: n, path: s.paths[n.id]})
	}
}

// hasContent tells whether a file's bytes are those that were saved.
func (n *node) hasContent(saved *savedNode, now savedState) bool {
	switch then := *saved.State; {
	case now == then:
		return true
	case n.kind != unix.S_IFREG || now.Size != then.Size:
		return false
	case saved.Sum != nil:
		sum := n.sum()
		return sum != nil && *sum == *saved.Sum
	default:
		// An archive may keep only the seconds.
		return now.Size == 0 || now.Mtime == then.Mtime || now.Mtime == then.Mtime-then.Mtime%int64(time.Second)
	}
}

func (s *search) treeOf(saved *savedNode) *tree {
	return s.trees[max(slices.IndexFunc(s.trees, func(t *tree) bool { return t.id == saved.Tree }), 0)]
}

// keepLost makes a node for one that no name leads to, since the guest still counts on it.
func (s *search) keepLost(saved *savedNode) {
	if saved.Removed && s.remake(saved) == nil {
		return
	}
	n := &node{identity: identity{kind: saved.Kind}, export: s.export, tree: s.treeOf(saved), id: saved.ID, lookups: saved.Lookups}
	s.nodes[n.id] = n
	s.used.nodes.add(1)
	n.attrsCached, n.dataCached = true, saved.DataCached
	name, hadName := s.paths[n.id]
	if hadName {
		n.invalidate(true)
		s.doubts = append(s.doubts, doubt{node: n, path: name, missing: true})
	} else if saved.Removed {
		s.doubts = append(s.doubts, doubt{node: n, path: path.Join(n.tree.path, "(a removed file)"), missing: true})
	}
}

// remake gives back a file that was open with no name. Not every file system
// can make one so, and it has a name for a moment.
func (s *search) remake(saved *savedNode) error {
	top, name := s.treeOf(saved).top, ".csbx-"+rand.Text()
	dir, err := top.descriptor(pathOnly)
	if err != nil || saved.State == nil {
		return errBadTable
	}
	fd, err := unix.Openat(dir, name, unix.O_CREAT|unix.O_EXCL|unix.O_RDWR|unix.O_CLOEXEC, uint32(saved.State.Mode&0o777))
	if err != nil {
		return err
	}
	err = errors.Join(unix.Unlinkat(dir, name, 0), unix.Fchownat(fd, "", int(saved.State.UID), int(saved.State.GID), unix.AT_EMPTY_PATH))
	for rest, n := saved.Content, 0; err == nil && len(rest) > 0; rest = rest[max(n, 0):] {
		n, err = unix.Write(fd, rest)
	}
	st, statErr := statAt(fd, "")
	if err := errors.Join(err, statErr); err != nil {
		closeFD(fd)
		return err
	}
	n := s.newNode(saved.ID, top.tree, &st)
	n.lookups, n.attrsCached, n.dataCached = saved.Lookups, true, saved.DataCached
	n.adopt(fd, writing)
	return nil
}

// reopen gives the guest's open files their handles and locks back.
func (s *search) reopen(handles []savedHandle) error {
	for _, saved := range handles {
		n := s.nodes[saved.Node]
		if n == nil || s.handles[saved.ID] != nil {
			return errBadTable
		}
		if err := s.roomForHandle(); err != nil {
			return fmt.Errorf("open %s again: %w", quote(s.paths[n.id]), err)
		}
		// If this fails, the node is in doubt.
		_, _ = n.descriptor(pathOnly)
		h := &handle{id: saved.ID, node: n, flags: saved.Flags, flock: -1}
		if saved.Writable {
			h.flags = unix.O_RDWR
		}
		s.addHandle(h)
		for _, lock := range saved.Locks {
			if err := s.tryLock(h, lock.request()); errors.Is(err, unix.EAGAIN) {
				return fmt.Errorf("the saved container holds a lock on %s, and another has that now; give each its own copy of the root", quote(s.paths[n.id]))
			} else if err != nil {
				return fmt.Errorf("lock %s again: %w", quote(s.paths[n.id]), err)
			}
		}
	}
	return nil
}
