package passthrough

import (
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// reset drops all that the guest holds of the export.
func (e *export) reset() {
	for _, h := range e.handles {
		e.closeHandle(h)
	}
	for _, n := range e.nodes {
		n.destroy()
	}
	for _, t := range e.trees {
		t.top = nil
	}
	e.replay.end()
	e.changes.Release()
	e.changes = nil
	e.nodes, e.inodes, e.handles = nil, nil, nil
	e.mounted, e.systemChanged, e.lower = false, false, lowerLayer{}
	delete(e.connected, e.id)
	e.session++
}

// connect starts the export afresh, with only its tops. Those of a restored guest
// have the given ids.
func (e *export) connect(tops map[fileshare.ExportID]uint64) error {
	e.reset()
	e.delayed.Discard(e.id)
	e.nodes, e.inodes = map[uint64]*node{}, map[identity]*node{}
	e.handles = map[uint64]*handle{}
	e.mounts, e.numbers = map[uint64]*tree{}, inodeNumbers{}
	e.lower.superseded = map[*node]struct{}{}
	for _, t := range e.trees {
		if err := e.findTop(t, tops[t.id]); err != nil {
			return err
		}
	}
	e.mounted, e.connected[e.id] = true, e
	return nil
}

// init starts a connection.
func (e *export) init(r *request) error {
	in, err := fuse.Take[fuse.InitIn](&r.Body)
	if err != nil {
		return err
	}
	if in.Major != fuse.Major || in.Minor < fuse.Minor {
		return unix.EPROTO
	}
	if err := e.connect(nil); err != nil {
		return err
	}

	out := fuse.InitOut{
		Major: fuse.Major, Minor: fuse.Minor,
		Flags: fuse.InitAsyncRead | fuse.InitBigWrites | fuse.InitDontMask | fuse.InitReaddirplus |
			fuse.InitParallelDirops | fuse.InitMaxPages | fuse.InitCacheSymlinks |
			fuse.InitKillPrivV2 | fuse.InitSetxattrExt | fuse.InitPosixACL | fuse.InitExt,
		MaxBackground: 64, CongestionThreshold: 48,
		MaxWrite: fileshare.MaxData, MaxPages: fileshare.MaxData / 4096, TimeGran: 1,
		// A page fault reads this much around itself, and a root is mostly
		// programs, of which little runs.
		MaxReadahead: 256 << 10,
	}
	if e.seesOpens() {
		// FUSE_ATOMIC_O_TRUNC is left out: with it, a file is empty before Landlock has been asked.
		out.Flags |= fuse.InitPosixLocks | fuse.InitFlockLocks
	}
	if !e.root {
		out.MaxReadahead = 2 * fileshare.MaxData
	}
	out.Flags &= in.Flags
	if offered, err := fuse.Take[uint32](&r.Body); err == nil && in.Flags&fuse.InitExt != 0 {
		out.Flags2 = offered & fuse.Init2MapDirect
	}
	e.mapsDirect = out.Flags2 != 0
	return reply(e, out)
}
