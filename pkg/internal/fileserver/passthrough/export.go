package passthrough

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Export describes a host directory or file to share.
type Export struct {
	// Owner is the id of the container that needs it.
	Owner  string
	Source string
	// Path is where the owner has it. Name is the same in a container that is
	// restored from the owner, and unlike that of any other of its exports.
	Path, Name string
	// Recursive includes the mounts below Source.
	Recursive bool
	ReadOnly  bool
	// Root marks a container's root, and the mounts below it.
	Root bool
	// Overlaid says that it is ReadOnly, and lies under an overlay in the guest.
	Overlaid bool
	// Budget, if set, limits what the owner writes. Its writable Root has one to
	// itself, and its other exports share another.
	Budget *budget.Budget
	// NoSetuid keeps the guest from making a file setuid or setgid, and from giving
	// it capabilities.
	NoSetuid bool
	// Public shows only what any user of the host may read. It must be ReadOnly.
	Public bool
}

// exportKey is equal for trees that one FUSE mount could serve.
type exportKey struct {
	dev                        uint64
	overlaid, budgeted, public bool
	budget                     budget.Budget
}

// export is one FUSE mount in the guest. It serves all the trees that lie on one
// file system, so that a file which two of them hold is one inode to the guest.
type export struct {
	*worker
	// id is that of its first tree.
	id  fileshare.ExportID
	key exportKey
	// root says that it was made for a container's root.
	root bool
	// layer is the account of an engine's layer, and nil for any other export.
	layer              *budget.Account
	released, noSetuid atomic.Bool

	trees    []*tree
	revision saved.Revision
	// counted says that layer has been charged with all that the layer holds.
	counted bool
	// session counts the guest's connections; mounted is true during one.
	session int
	mounted bool
	// mapsDirect says that the guest can map a file that bypasses its cache.
	mapsDirect bool
	// systemChanged says that the relay has been told to answer no more opens.
	systemChanged bool
	nodes         map[uint64]*node
	inodes        map[identity]*node
	handles       map[uint64]*handle
	// mappable counts the handles through which a shared mapping can be written.
	mappable int
	// mounts has the trees by their mounts' ids.
	mounts  map[uint64]*tree
	numbers inodeNumbers
	lower   lowerLayer
	// changes is nil until the host has made one since the last round of replay.
	changes *changeLog
	replay  replay
}

// Add exports a mount tree, and takes over its descriptor. It reports whether
// an earlier tree serves instead.
func (s *Server) Add(spec Export, layout Tree, fd int) (m fileshare.Mount, shared bool, err error) {
	t, err := newTree(spec, layout, fd)
	if err == nil {
		t, err = s.claim(spec, t)
	}
	if shared = err == nil && t.fd != fd; err != nil || shared {
		closeFD(fd)
	}
	if err != nil {
		return m, false, err
	}
	e := t.export
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.queue.Wake()
	if err := e.attach(t); err != nil {
		return m, shared, err
	}
	return fileshare.Mount{
		ID: t.id, Export: e.id, Source: t.guestPath(), Type: uint32(t.key.top.kind), ReadOnly: t.readOnly, Overlaid: e.overlaid(),
	}, shared, nil
}

// claim returns the tree that is to serve spec: fresh, or an earlier one like it.
func (s *Server) claim(spec Export, fresh *tree) (t *tree, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if spec.Budget != nil {
		if err := s.openAccount(spec.Owner, *spec.Budget); err != nil {
			return nil, err
		}
	}
	var exportID fileshare.ExportID
	if s.restoring != nil {
		t, exportID, err = s.findSaved(spec, fresh)
	} else if t = s.findTree(fresh); t == nil {
		fresh.id = s.lastExport + 1
		fresh.virtualPath, exportID = virtualPathOf(fresh), s.exportFor(fresh)
	}
	if err == nil && t == nil {
		t, err = fresh, s.admit(fresh, exportID)
	}
	if err != nil {
		return nil, err
	}
	t.claims = append(t.claims, claim{spec.Owner, spec.Path, spec.Name})
	s.choosePayer(t)
	s.forbidSetuid(t)
	return t, nil
}

func (s *Server) findTree(like *tree) *tree {
	// A writable root may be sealed later, which must bind no other container.
	if like.key.root && !like.key.overlaid {
		return nil
	}
	for _, t := range s.trees {
		if t.key == like.key && slices.Equal(t.MountPoints, like.MountPoints) && !t.sealed {
			return t
		}
	}
	return nil
}

// exportFor returns the export that a new tree is to join, or the tree's own id.
// A root keeps to itself, for its smaller read-ahead, but for binds that overlap it.
func (s *Server) exportFor(fresh *tree) fileshare.ExportID {
	if fresh.key.root {
		return fresh.id
	}
	overlapping, barred := map[*export]bool{}, map[*export]bool{}
	for _, t := range s.trees {
		overlapping[t.export] = overlapping[t.export] || nested(t.key.source, fresh.key.source)
		barred[t.export] = barred[t.export] || t.key.exportKey != fresh.key.exportKey || t.hidesFrom(fresh) || fresh.hidesFrom(t)
	}
	best := fresh.id
	for e, overlaps := range overlapping {
		better := best == fresh.id || overlaps && !overlapping[s.exports[best]] || overlaps == overlapping[s.exports[best]] && e.id < best
		if !barred[e] && (overlaps || !e.root) && better {
			best = e.id
		}
	}
	return best
}

// admit puts a tree in an export, which it makes if need be.
func (s *Server) admit(t *tree, id fileshare.ExportID) error {
	if len(s.trees) >= MaxExports {
		return ErrTooManyExports
	}
	if s.used.descriptors.get()+2 > s.limits.Descriptors { // the tree, and its top
		return errors.New("the sandbox has too many files open")
	}
	s.used.descriptors.add(1)
	if s.exports[id] == nil {
		key := t.key.exportKey
		if s.workers[key.dev] == nil {
			s.workers[key.dev] = s.startWorker(s.router.NewQueue())
		}
		s.exports[id] = &export{worker: s.workers[key.dev], id: id, key: key, root: t.key.root, revision: s.revision}
		s.exports[id].replay.export = s.exports[id]
		if t.Layer {
			s.exports[id].layer = budget.Open(key.budget)
		}
		s.router.Route(id, s.workers[key.dev].queue)
	}
	t.export, s.trees[t.id], s.lastExport = s.exports[id], t, max(s.lastExport, t.id)
	return nil
}

// Seal refuses further writes to a tree and closes what is open for writing, so
// that its mount can be made read-only.
func (s *Server) Seal(id fileshare.ExportID) error {
	s.mu.Lock()
	t := s.trees[id]
	if t == nil || slices.ContainsFunc(t.claims, func(c claim) bool { return c.owner != t.claims[0].owner }) {
		s.mu.Unlock()
		return errors.New("it has been released, or another container shares it")
	}
	t.sealed = true
	s.mu.Unlock()

	e := t.export
	e.mu.Lock()
	defer e.mu.Unlock()
	t.readOnly = true
	e.chooseTrees()
	for _, n := range e.nodes {
		if n.tree == t {
			n.stopWriting()
		}
	}
	e.queue.Wake()
	return nil
}

// Release ends an owner's claims, and the trees that no one else claims. Those
// on a file system that hangs are closed when it answers again.
func (s *Server) Release(owner string) {
	s.mu.Lock()
	delete(s.accounts, owner)
	unclaimed, inUse := map[*export][]*tree{}, map[*export]bool{}
	for id, t := range s.trees {
		if t.claims = slices.DeleteFunc(t.claims, func(c claim) bool { return c.owner == owner }); len(t.claims) > 0 {
			s.choosePayer(t)
			inUse[t.export] = true
			continue
		}
		delete(s.trees, id)
		unclaimed[t.export] = append(unclaimed[t.export], t)
	}
	var closing sync.WaitGroup
	for e, trees := range unclaimed {
		if !inUse[e] {
			delete(s.exports, e.id)
			s.router.Route(e.id, nil)
			e.released.Store(true)
		}
		closing.Go(func() { e.close(trees...) })
	}
	s.mu.Unlock()

	ctx, closed := context.WithTimeout(context.Background(), releasePatience)
	go func() {
		closing.Wait()
		closed()
	}()
	<-ctx.Done()
}

// close closes some of the export's trees, and its worker after that one's last.
func (e *export) close(trees ...*tree) {
	e.mu.Lock()
	if e.released.Load() {
		e.reset()
		delete(e.exports, e.id)
	}
	e.withdraw(trees)
	e.mu.Unlock()

	s := e.server
	s.mu.Lock()
	defer s.mu.Unlock()
	defer e.queue.Wake()
	for _, other := range s.exports {
		if other.worker == e.worker {
			return
		}
	}
	if s.workers[e.key.dev] == e.worker {
		e.queue.Close()
		delete(s.workers, e.key.dev)
	}
}
