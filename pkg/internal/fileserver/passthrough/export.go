package passthrough

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Export describes a host folder or file to share.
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
	// Root marks a container's root. The guest opens its files without asking,
	// and keeps locks on them to itself. One that is ReadOnly from the start lies
	// under an overlay in the guest.
	Root bool
	// Budget, if set, is shared by all of the owner's writable exports.
	Budget *Budget
}

// Tree describes the detached mount that serves an export.
type Tree struct {
	// Covers is the same for trees that have the same mount points covered.
	Covers string
	// Origin is where its top lies in its file system.
	Origin Location
}

// exportKey is equal for exports that one mount can serve.
type exportKey struct {
	source, covers                      string
	dev, ino                            uint64
	recursive, readOnly, root, budgeted bool
	budget                              Budget
}

type export struct {
	*lane
	id     fileshare.ExportID
	key    exportKey
	origin Location
	// tree keeps the covers in place.
	tree int

	// The server's lock guards these three. The owners are in order of arrival.
	owners []string
	claims []claim
	sealed bool
	// payer is the first owner's account, if there is a budget.
	payer    atomic.Pointer[account]
	released atomic.Bool

	readOnly bool
	// session counts the guest's connections; mounted is true during one.
	session int
	mounted bool
	// mapsDirect says that the guest can map a file that bypasses its cache.
	mapsDirect bool
	nodes      map[uint64]*node
	inodes     map[identity]*node
	handles    map[uint64]*handle
	locks      map[*node]map[uint64]*lockOwner
	mounts     map[uint64]filesystem
	numbers    inodeNumbers
	lower      lowerLayer
	changes    changeLog
	act        act
}

// claim is one of an owner's mounts of an export.
type claim struct{ owner, path, name string }

// Add exports a mount tree, and takes over its descriptor. It reports whether
// an existing export serves instead.
func (s *Server) Add(spec Export, t Tree, tree int) (m fileshare.Mount, shared bool, err error) {
	defer func() {
		if err != nil || shared {
			closeFD(tree)
		}
	}()
	st, err := statAt(tree, "")
	if err != nil {
		return m, false, fmt.Errorf("inspect its mount: %w", err)
	}
	id := numberOf(&st)
	key := exportKey{
		source: spec.Source, covers: t.Covers, dev: id.dev, ino: id.ino,
		recursive: spec.Recursive, readOnly: spec.ReadOnly, root: spec.Root,
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if spec.Budget != nil && !spec.ReadOnly {
		key.budgeted, key.budget = true, *spec.Budget
		if err := s.openAccount(spec.Owner, key.budget); err != nil {
			return m, false, err
		}
	}
	e, next := s.findExport(key), s.lastExport+1
	if s.restoring != nil {
		if e, next, err = s.findSaved(spec, key); err != nil {
			return m, false, err
		}
	}
	if shared = e != nil; !shared {
		if len(s.exports) >= MaxExports {
			return m, false, ErrTooManyExports
		}
		if s.used.descriptors.get()+2 > s.limits.Descriptors {
			return m, false, errors.New("the sandbox has too many files open")
		}
		s.used.descriptors.add(2) // the tree, and the top's own
		if s.lanes[key.dev] == nil {
			s.lanes[key.dev] = s.startLane()
		}
		s.lastExport = max(s.lastExport, next)
		e = &export{lane: s.lanes[key.dev], id: next, key: key, origin: t.Origin, tree: tree, readOnly: spec.ReadOnly}
		s.exports[e.id] = e
	}
	if !slices.Contains(e.owners, spec.Owner) {
		e.owners = append(e.owners, spec.Owner)
	}
	e.claims = append(e.claims, claim{spec.Owner, spec.Path, spec.Name})
	s.choosePayer(e)
	return fileshare.Mount{ID: e.id, Type: uint32(id.kind), ReadOnly: spec.ReadOnly}, shared, nil
}

func (s *Server) findExport(key exportKey) *export {
	// A writable root may be sealed later, which must bind no other container.
	if key.root && !key.readOnly {
		return nil
	}
	for _, e := range s.exports {
		if e.key == key && !e.sealed {
			return e
		}
	}
	return nil
}

// Seal refuses further writes to an export and closes what is open for writing,
// so that its mount can be made read-only.
func (s *Server) Seal(id fileshare.ExportID) error {
	s.mu.Lock()
	e := s.exports[id]
	if e == nil || len(e.owners) > 1 {
		s.mu.Unlock()
		return errors.New("it has been released, or another container shares it")
	}
	e.sealed = true
	s.mu.Unlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	e.readOnly = true
	for _, n := range e.nodes {
		n.stopWriting()
	}
	e.interrupt()
	return nil
}

// Release ends an owner's claims, and the exports that no one else claims. Those
// on a file system that hangs are closed when it answers again.
func (s *Server) Release(owner string) {
	var closing sync.WaitGroup
	s.mu.Lock()
	delete(s.accounts, owner)
	for id, e := range s.exports {
		e.claims = slices.DeleteFunc(e.claims, func(c claim) bool { return c.owner == owner })
		if e.owners = slices.DeleteFunc(e.owners, func(o string) bool { return o == owner }); len(e.owners) > 0 {
			s.choosePayer(e)
			continue
		}
		delete(s.exports, id)
		e.released.Store(true)
		closing.Go(e.close)
	}
	s.mu.Unlock()

	ctx, closed := context.WithTimeout(context.Background(), releasePatience)
	go func() {
		closing.Wait()
		closed()
	}()
	<-ctx.Done()
}

func (e *export) close() {
	e.mu.Lock()
	e.reset()
	closeFD(e.tree)
	e.used.descriptors.add(-2)
	e.mu.Unlock()

	s := e.server
	s.mu.Lock()
	defer s.mu.Unlock()
	defer e.interrupt()
	for _, other := range s.exports {
		if other.lane == e.lane {
			return
		}
	}
	if !e.inbox.closed {
		e.inbox.closed = true
		delete(s.lanes, e.key.dev)
	}
}
