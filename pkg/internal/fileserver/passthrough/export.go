package passthrough

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Export describes a host folder or file to share.
type Export struct {
	// Owner is the id of the container that needs it.
	Owner  string
	Source string
	// Recursive includes the mounts below Source.
	Recursive bool
	ReadOnly  bool
	// Root marks a container's root. The guest opens its files without asking,
	// and keeps locks on them to itself.
	Root bool
	// Budget, if set, is shared by all of the owner's writable exports.
	Budget *Budget
}

// exportKey is equal for exports that one mount can serve.
type exportKey struct {
	source                              string
	dev, ino                            uint64
	recursive, readOnly, root, budgeted bool
	budget                              Budget
}

type export struct {
	*Server
	id  fileshare.ExportID
	key exportKey
	// tree keeps the mounts below the root in place.
	tree int
	// owners is in order of arrival. The first one's budget pays.
	owners   []string
	readOnly bool
	sealed   bool

	// session counts the guest's connections; mounted is true during one.
	session int
	mounted bool
	// acls says that the guest enforces ACLs.
	acls    bool
	nodes   map[uint64]*node
	inodes  map[identity]*node
	handles map[uint64]*handle
	locks   map[*node]map[uint64]*lockOwner
	mounts  map[uint64]filesystem
	numbers inodeNumbers
}

// Add exports a mount tree, and takes over its descriptor. It reports whether
// an existing export serves instead.
func (s *Server) Add(spec Export, tree int) (m fileshare.Mount, shared bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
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
	if id.kind == unix.S_IFCHR || id.kind == unix.S_IFBLK {
		return m, false, errors.New("a host device cannot be shared with a VM: remove the mount")
	}
	key := exportKey{source: spec.Source, dev: id.dev, ino: id.ino, recursive: spec.Recursive, readOnly: spec.ReadOnly, root: spec.Root}
	if spec.Budget != nil && !spec.ReadOnly {
		key.budgeted, key.budget = true, *spec.Budget
		if err := s.openAccount(spec.Owner, key.budget); err != nil {
			return m, false, err
		}
	}
	e := s.findExport(key)
	if shared = e != nil; !shared {
		if len(s.exports) >= maxExports {
			return m, false, fmt.Errorf("a sandbox can have at most %d mounts", maxExports)
		}
		if s.used.descriptors+2 > s.limits.Descriptors {
			return m, false, errors.New("the sandbox has too many files open")
		}
		s.used.descriptors += 2 // the tree, and the root's own
		s.lastExport++
		e = &export{Server: s, id: s.lastExport, key: key, tree: tree, readOnly: spec.ReadOnly}
		s.exports[e.id] = e
	}
	if !slices.Contains(e.owners, spec.Owner) {
		e.owners = append(e.owners, spec.Owner)
	}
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
	defer s.mu.Unlock()
	e := s.exports[id]
	if e == nil || len(e.owners) > 1 {
		return errors.New("it has been released, or another container shares it")
	}
	e.readOnly, e.sealed = true, true
	for _, n := range e.nodes {
		n.stopWriting()
	}
	s.interrupt()
	return nil
}

// Release ends an owner's claims, and the exports that no one else claims.
func (s *Server) Release(owner string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.accounts, owner)
	for id, e := range s.exports {
		e.owners = slices.DeleteFunc(e.owners, func(o string) bool { return o == owner })
		if len(e.owners) == 0 {
			e.reset()
			closeFD(e.tree)
			s.used.descriptors -= 2
			delete(s.exports, id)
		}
	}
	s.interrupt()
}

// reset drops all that the guest holds of the export.
func (e *export) reset() {
	for _, h := range e.handles {
		e.closeHandle(h)
	}
	for _, n := range e.nodes {
		n.destroy()
	}
	e.nodes, e.inodes, e.handles, e.locks = nil, nil, nil, nil
	e.mounted = false
	e.session++
}

// init starts a connection.
func (e *export) init(r *request) error {
	in, err := take[wire.InitIn](r)
	if err != nil {
		return err
	}
	if in.Major != wire.Major || in.Minor < wire.Minor {
		return unix.EPROTO
	}
	e.reset()
	e.held.discard(e)
	e.nodes, e.inodes = map[uint64]*node{}, map[identity]*node{}
	e.handles, e.locks = map[uint64]*handle{}, map[*node]map[uint64]*lockOwner{}
	e.mounts, e.numbers = map[uint64]filesystem{}, inodeNumbers{}

	fd, err := unix.FcntlInt(uintptr(e.tree), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	st, err := statAt(fd, "")
	if err != nil {
		closeFD(fd)
		return err
	}
	e.mounts[st.Mnt_id] = filesystemOf(fd)
	root := e.newNode(wire.RootID, &st)
	root.adopt(fd, pathOnly)
	root.watch()
	e.mounted = true

	out := wire.InitOut{
		Major: wire.Major, Minor: wire.Minor,
		Flags: wire.InitAsyncRead | wire.InitBigWrites | wire.InitDontMask | wire.InitReaddirplus |
			wire.InitParallelDirops | wire.InitMaxPages | wire.InitCacheSymlinks |
			wire.InitKillPrivV2 | wire.InitSetxattrExt,
		MaxBackground: 64, CongestionThreshold: 48,
		MaxWrite: fileshare.MaxData, MaxPages: fileshare.MaxData / 4096, TimeGran: 1,
		// A page fault reads this much around itself, and a root is mostly
		// programs, of which little runs.
		MaxReadahead: 256 << 10,
	}
	if !e.key.root {
		out.Flags |= wire.InitPosixLocks | wire.InitFlockLocks | wire.InitAtomicTrunc
		out.MaxReadahead = 2 * fileshare.MaxData
	}
	// The guest's kernel never caches the ACL of a mount's root, so enforcing ACLs
	// adds a round trip to every path that anyone but its owner looks up.
	if e.acls = hasACL(e.pathOf(fd)); e.acls {
		out.Flags |= wire.InitPosixACL
	}
	out.Flags &= in.Flags
	return reply(e, out)
}
