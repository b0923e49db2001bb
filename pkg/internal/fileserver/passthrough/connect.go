package passthrough

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// topID is the node of the exported folder or file.
const topID = wire.RootID + 1

// reset drops all that the guest holds of the export.
func (e *export) reset() {
	for _, h := range e.handles {
		e.closeHandle(h)
	}
	for _, n := range e.nodes {
		n.destroy()
	}
	e.endAct()
	e.used.changes.add(-len(e.changes.byPlace))
	e.changes = changeLog{}
	e.nodes, e.inodes, e.handles, e.locks = nil, nil, nil, nil
	e.mounted, e.lower = false, lowerLayer{}
	delete(e.exports, e.id)
	e.session++
}

// connect starts the export afresh, with only its top.
func (e *export) connect() (*node, error) {
	e.reset()
	e.held.discard(e)
	e.nodes, e.inodes = map[uint64]*node{}, map[identity]*node{}
	e.handles, e.locks = map[uint64]*handle{}, map[*node]map[uint64]*lockOwner{}
	e.mounts, e.numbers = map[uint64]filesystem{}, inodeNumbers{}
	e.lower.superseded = map[*node]struct{}{}

	fd, err := unix.FcntlInt(uintptr(e.tree), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	st, err := statAt(fd, "")
	if err != nil {
		closeFD(fd)
		return nil, err
	}
	e.mounts[st.Mnt_id] = filesystemOf(fd)
	top := e.newNode(topID, &st)
	top.adopt(fd, pathOnly)
	top.watch()
	e.mounted, e.exports[e.id] = true, e
	return top, nil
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
	if _, err := e.connect(); err != nil {
		return err
	}

	out := wire.InitOut{
		Major: wire.Major, Minor: wire.Minor,
		Flags: wire.InitAsyncRead | wire.InitBigWrites | wire.InitDontMask | wire.InitReaddirplus |
			wire.InitParallelDirops | wire.InitMaxPages | wire.InitCacheSymlinks |
			wire.InitKillPrivV2 | wire.InitSetxattrExt | wire.InitPosixACL | wire.InitExt,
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
	out.Flags &= in.Flags
	if offered, err := take[uint32](r); err == nil && in.Flags&wire.InitExt != 0 {
		out.Flags2 = offered & wire.Init2MapDirect
	}
	e.mapsDirect = out.Flags2 != 0
	return reply(e, out)
}

// lobby answers for the root of the guest's FUSE mount: a folder that exists only
// here, and holds the export's top. The guest's kernel does not cache the ACL of
// a FUSE mount's root, and would ask for it on every path that it looks up.
func (e *export) lobby(r *request) error {
	switch r.Opcode {
	case wire.OpGetattr:
		// With no bits for the group, the kernel looks for no ACL.
		return reply(e, wire.AttrOut{Seconds: uint64(forever / time.Second), Attr: wire.Attr{Ino: wire.RootID, Mode: unix.S_IFDIR | 0o501, Nlink: 1}})
	case wire.OpLookup:
		name, err := r.lastName()
		if err == nil && name != fileshare.TopName && e.act.isActor(r) {
			return e.alias(name)
		}
		if err != nil || name != fileshare.TopName {
			return unix.ENOENT
		}
		top := e.nodes[topID]
		st, err := top.stat()
		if err != nil {
			return err
		}
		top.introduced = e.watcher.now()
		top.observe(&st)
		return reply(e, top.entry(nil, &st))
	case wire.OpGetxattr:
		return e.cue(r)
	case wire.OpUnlink, wire.OpRmdir:
		if name, err := r.lastName(); err == nil && name != fileshare.TopName && e.act.isActor(r) {
			return nil // an alias
		}
	}
	return unix.EPERM
}
