package passthrough

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// A change under a budget is estimated, refused if that is too much, made, and then
// measured. So an account can be overdrawn by what one request has allocated unforeseen.

// openAccount opens the one that an owner's mounts share. It needs the server's lock.
func (s *Server) openAccount(owner string, b budget.Budget) error {
	if b.Bytes < 0 || b.BytesPerSecond < 0 || b.IOPS < 0 {
		return errors.New("a write budget cannot be negative")
	}
	if s.accounts[owner] == nil {
		s.accounts[owner] = budget.Open(b)
	}
	if s.accounts[owner].Budget != b {
		return errors.New("a container's writable mounts must all have the same write budget")
	}
	return nil
}

// choosePayer needs the server's lock. What lies in a layer is paid for by that, by
// whichever mount it is written.
func (s *Server) choosePayer(t *tree) {
	if t.export.layer != nil {
		t.payer.Store(t.export.layer)
	} else if t.key.budgeted {
		t.payer.Store(s.accounts[t.claims[0].owner])
	}
}

func (id identity) billed() budget.File {
	return budget.File{Dev: id.dev, Ino: id.ino, Birth: id.birth}
}

// payer is nil without a budget.
func (n *node) payer() *budget.Account { return n.tree.payer.Load() }

// awaitsCopyUp reports whether overlayfs may copy all of the node at its first change.
func (n *node) awaitsCopyUp() bool {
	return n.tree.fs == overlay && n.payer() != nil && !n.payer().Holds(n.billed())
}

// estimate returns by how much a change may grow a file that is in this state.
type estimate func(st *unix.Statx_t) budget.Usage

func noGrowth(*unix.Statx_t) budget.Usage { return budget.Usage{} }

func oneMoreName(*unix.Statx_t) budget.Usage { return budget.Usage{Other: budget.BlockSize} }

// longerName lets a full disk rename, until directories have grown past the budget.
func longerName(dir *node) estimate {
	if dir.isOverdrawn() {
		return oneMoreName
	}
	return noGrowth
}

// growthTo is for a change of a file's length.
func growthTo(length int64) estimate {
	return func(st *unix.Statx_t) budget.Usage {
		return budget.Usage{Length: max(budget.Round(length)-budget.UsageOf(st).Length, 0)}
	}
}

// filling is for a change that leaves a range of an open file allocated.
func filling(fd int, offset, end int64, lengthens bool) estimate {
	return func(st *unix.Statx_t) (growth budget.Usage) {
		if lengthens {
			growth = growthTo(end)(st)
		}
		if hole, err := unix.Seek(fd, offset, unix.SEEK_HOLE); err == nil {
			offset = hole
		}
		if offset == int64(st.Size) && st.Blocks > 0 {
			offset = budget.Round(offset) // The last block has room.
		}
		// Round has a ceiling, which an offset can be far above.
		growth.Blocks = budget.Round(max(end-offset&^(budget.BlockSize-1), 0))
		return growth
	}
}

// writingTo is for a write. Where the file has no holes it goes by the length alone, so that room
// which fallocate has set aside can be used. If that was wrong, the overdraft ends it.
func (n *node) writingTo(fd int, offset, size int64, appending bool) estimate {
	return func(st *unix.Statx_t) budget.Usage {
		if appending {
			offset = int64(st.Size)
		}
		if st.Blocks*512 >= st.Size && !n.isOverdrawn() {
			return growthTo(offset + size)(st)
		}
		return filling(fd, offset, offset+size, true)(st)
	}
}

func (n *node) isOverdrawn() bool {
	account := n.payer()
	if account == nil || account.Bytes == 0 {
		return false
	}
	room, _ := account.Room()
	return room < 0
}

// measured is a file before a change.
type measured struct {
	*node
	st     unix.Statx_t
	copyUp bool
}

// paying runs change, and charges for what it does to the files. If the budget does not
// cover the estimate for the first of them, and their copy-ups, it tells the guest
// instead. With no estimate, as for a removal, the change is never refused.
func (r *request) paying(growth estimate, change func() error, files ...*node) error {
	account := files[0].payer()
	if account == nil {
		return change()
	}
	var cost int64
	before := make([]measured, 0, len(files))
	for i, n := range files {
		if n == nil || slices.Contains(files[:i], n) {
			continue
		}
		st, err := n.stat()
		if err != nil {
			return err
		}
		before = append(before, measured{n, st, n.awaitsCopyUp()})
		cost += before[len(before)-1].copyUpCost()
	}
	if growth == nil {
		cost = 0
	} else {
		cost += account.Cost(files[0].billed(), growth(&before[0].st))
	}
	if !account.Reserve(cost) {
		if files[0].export.reclaim(files); !account.Reserve(cost) {
			return r.refuse(files[0].tree)
		}
	}
	defer account.Charge(-cost)
	// A call that fails may still have copied a file up, or keep what it has allocated.
	err := change()
	for i := range before {
		r.charge(account, &before[i])
	}
	return err
}

func (m *measured) copyUpCost() int64 {
	switch {
	case !m.copyUp:
		return 0
	case m.kind == unix.S_IFDIR:
		return budget.BlockSize // Its names stay below.
	}
	m.st.Nlink = 1 // The copy has only the one name.
	return budget.UsageOf(&m.st).Bytes()
}

func (r *request) charge(account *budget.Account, before *measured) {
	after, err := before.stat()
	if err != nil {
		return
	}
	id, growth := before.export.identify(&after), budget.UsageOf(&after)
	switch {
	case !before.copyUp:
		growth = growth.Minus(budget.UsageOf(&before.st))
		if r.Opcode == fuse.OpWrite && after.Size > before.st.Size {
			// XFS allocates far ahead of a file that grows, and takes that back by itself.
			growth.Blocks = min(growth.Blocks, budget.Round(int64(len(r.Body)))+2*budget.BlockSize)
		}
		if growth == (budget.Usage{}) {
			return
		}
	case id == before.identity && after.Ctime == before.st.Ctime:
		return // It is still in the lower layer.
	default:
		r.pace(account, growth.Blocks, 1)
		before.chargeParents(account)
		before.setIdentity(id)
	}
	account.Add(id.billed(), growth)
	before.noteLinks(&after)
}

// chargeParents follows a copy-up, which makes the directories above the file too.
func (n *node) chargeParents(account *budget.Account) {
	for _, link := range n.links {
		for at := range link.upward() {
			if !at.dir.awaitsCopyUp() {
				break
			}
			account.Add(at.dir.billed(), budget.Usage{Length: budget.BlockSize})
		}
	}
}

// chargeNew follows the making of a file.
func (n *node) chargeNew(st *unix.Statx_t) {
	if account := n.payer(); account != nil {
		account.Free(n.billed()) // The host may have removed a file that had its number.
		account.Add(n.billed(), budget.UsageOf(st))
		n.noteLinks(st)
	}
}

// refuse reports that the budget is gone.
func (r *request) refuse(t *tree) error {
	if t.payer.Load().ShouldReport(r.PID) {
		pid := binary.LittleEndian.AppendUint32(nil, r.PID)
		t.export.notices = fileshare.Frame{Kind: fileshare.KindFull, Export: t.id, Payload: pid}.Append(t.export.notices)
		// The reply follows the report, so that the process cannot exit first.
		r.due = later(r.due, time.Now())
	}
	return unix.ENOSPC
}

// pace delays the reply until the rates allow for what the request has done.
func (r *request) pace(account *budget.Account, bytes, operations int64) {
	if account == nil {
		return
	}
	if due := account.Pace(bytes, operations); !due.IsZero() {
		r.due, r.written = later(r.due, due), r.written+max(bytes, 1)
	}
}

// operations returns what a request counts as against the IOPS. The host's cache joins a
// file's metadata to its data, and [export.write] counts for itself.
func (r *request) operations(op operation) int64 {
	switch r.Opcode {
	case fuse.OpWrite:
		return 0
	case fuse.OpSetattr, fuse.OpSetxattr, fuse.OpRemovexattr:
		if r.node.writers > 0 {
			return 0
		}
	case fuse.OpFsync, fuse.OpFsyncdir:
		return 1
	}
	if op.mutates {
		return 1
	}
	return 0
}

// limitStatfs makes the budget the size of the file system. What the host has left still bounds the room.
func (n *node) limitStatfs(out *fuse.StatfsOut) {
	account := n.payer()
	if account == nil || account.Bytes == 0 || n.tree.readOnly {
		return
	}
	n.export.reclaim([]*node{n})
	bytes, files := account.Room()
	free := uint64(max(bytes, 0)) / budget.BlockSize
	if out.Blocks > 0 { // Some file systems give no figures.
		out.Bavail = min(free, out.Bavail*uint64(out.Frsize)/budget.BlockSize)
	} else {
		out.Bavail = free
	}
	if out.Files > 0 {
		out.Ffree = min(out.Ffree, uint64(files))
	} else {
		out.Ffree = uint64(files)
	}
	out.Blocks, out.Bfree, out.Bsize, out.Frsize = uint64(account.Bytes)/budget.BlockSize, free, budget.BlockSize, budget.BlockSize
	out.Files = out.Blocks
}
