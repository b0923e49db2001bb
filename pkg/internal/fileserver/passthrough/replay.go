package passthrough

import (
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// replay is a round in which a thread of the guest raises inotify's events for the
// host's changes; see [fileshare.ReplayBegin]. Nothing here changes the host.
type replay struct {
	*export
	// round has the changes that it is about.
	round *changeLog
	// thread is the replayer, or zero between rounds.
	thread uint32
	// sent counts the changes that the replayer has fetched.
	sent int
	// step is the change that it is replaying.
	step *change
	// shown says that it has been given the file that it is to remove or move.
	shown bool
	// aside has the directories that it has moved out of the announced change's way.
	aside map[*node]bool
	// parked has the replies that wait until it has closed the announced file.
	parked [][]byte
}

func (rp *replay) isReplayer(r *request) bool { return rp.thread != 0 && r.PID == rp.thread }

// holdsPrograms is true while the replayer may have a file open for writing, and so
// would make an execve of it fail.
func (rp *replay) holdsPrograms() bool {
	return rp.step != nil && rp.step.Events&unix.IN_CLOSE_WRITE != 0
}

func (rp *replay) endStep() {
	for _, frame := range rp.parked {
		rp.delayed.Add(router.Reply{Frame: frame, Export: rp.id})
	}
	rp.step, rp.shown, rp.aside, rp.parked = nil, false, nil, nil
}

func (rp *replay) end() {
	rp.endStep()
	rp.round.Release()
	*rp = replay{export: rp.export}
}

// command answers for an extended attribute of the mount's root.
func (rp *replay) command(r *request) error {
	room, roomErr := fuse.Take[fuse.Count](&r.Body)
	name, err := r.Body.LastName()
	switch {
	case roomErr != nil || err != nil || r.PID == 0 || r.Node != fuse.RootID || room.N < fileshare.ChangesSize:
		return unix.ENODATA
	case name == fileshare.ReplayBegin:
		rp.end()
		rp.round, rp.thread, rp.changes, r.ordered = rp.changes, r.PID, nil, true
		return nil
	case !rp.isReplayer(r):
		return unix.ENODATA
	}
	switch rp.endStep(); name {
	case fileshare.ReplayDone:
		return nil
	case fileshare.ReplayNext:
		rp.sendChanges()
		return nil
	case fileshare.ReplayEnd:
		rp.end()
		return nil
	}
	number, err := strconv.ParseUint(strings.TrimPrefix(name, fileshare.ReplayStep), 10, 32)
	if err != nil || number >= uint64(rp.sent) {
		return unix.ENODATA
	}
	c := rp.round.Entries()[number]
	if c.Events&inotify.NameEvents == 0 && (c.Node.isRunning() || rp.knows(c.Place.dir) && c.Place.dir.entries[c.Place.name].isRunning()) {
		return unix.ETXTBSY
	}
	rp.step, rp.aside, r.ordered = c, map[*node]bool{}, true
	rp.expireNames(c) // or the guest may not ask about them
	return nil
}

func (rp *replay) expireNames(c *change) {
	for _, p := range [...]place{c.Place, c.To} {
		if rp.knows(p.dir) {
			p.expireOnce()
		}
	}
}

// sendChanges includes the void ones, so that one request is little work.
func (rp *replay) sendChanges() {
	const most = 256
	entries, start := rp.round.Entries(), len(rp.out)
	for end := min(rp.sent+most, len(entries)); rp.sent < end; rp.sent++ {
		out := rp.out
		for _, c := range rp.describe(entries[rp.sent]) {
			c.Number = uint32(rp.sent)
			out = c.Append(out)
		}
		if rp.trimCache(0); len(out)-start > fileshare.ChangesSize {
			return
		}
		rp.out = out
	}
}

// current returns what is at the change's place now, if the replayer can take that
// for the file that the change was made to.
func current(c *change) (st unix.Statx_t, ok bool) {
	st, err := c.Place.stat()
	kind := st.Mode & unix.S_IFMT
	return st, err == nil && (kind == unix.S_IFDIR) == (c.Kind() == unix.S_IFDIR) && kind != unix.S_IFCHR && kind != unix.S_IFBLK
}

// describe returns what the replayer is to do for a change, as things stand now. That
// is two steps for a move, and at least one, which may be void.
func (rp *replay) describe(c *change) []fileshare.Change {
	switch {
	case c.IsMove():
		from, to := rp.describePlace(c, c.Place, unix.IN_MOVED_FROM), rp.describePlace(c, c.To, unix.IN_MOVED_TO)
		if rp.knows(c.Node) {
			from.Inode = c.Node.guestInode()
		}
		return []fileshare.Change{from, to}
	case c.Place.dir == nil:
		return []fileshare.Change{rp.describeNode(c.Node, c.Events)}
	}
	out := rp.describePlace(c, c.Place, c.Events&^unix.IN_ISDIR)
	if out.Path == "" {
		return []fileshare.Change{rp.describeNode(c.Node, c.Events)}
	}
	if st, ok := current(c); ok && c.Events&unix.IN_DELETE == 0 {
		id := numberOf(&st)
		out.Inode, out.Mode = rp.numbers.of(id.dev, id.ino), uint32(st.Mode)
	}
	if rp.revision == saved.FirstRevision && out.Mode&0o111 != 0 {
		out.Events &^= unix.IN_CLOSE_WRITE // That replayer would keep the program from being run.
	}
	if rp.knows(c.Node) && c.Node.guestInode() != out.Inode {
		return []fileshare.Change{out, rp.describeNode(c.Node, c.Events)}
	}
	return []fileshare.Change{out}
}

// describePlace gives no path for a place that is out of sight.
func (rp *replay) describePlace(c *change, p place, events uint32) fileshare.Change {
	out := fileshare.Change{Events: events, Mode: uint32(c.Kind())}
	if !rp.knows(p.dir) {
		return out
	}
	if dir, ok := p.dir.replayPath(); ok {
		out.Dir, out.Path = p.dir.guestInode(), path.Join(dir, p.name)
	}
	if events != unix.IN_MOVED_FROM && rp.knows(c.Former) && c.Former.isRemoved() {
		out.Former = c.Former.guestInode()
	}
	return out
}

// describeNode is for the watches on the node itself.
func (rp *replay) describeNode(n *node, events uint32) fileshare.Change {
	if !rp.knows(n) {
		return fileshare.Change{}
	}
	out := fileshare.Change{Inode: n.guestInode(), Mode: uint32(n.mode), Events: events & inotify.InodeEvents, Path: n.alias()}
	if n.kind == unix.S_IFDIR {
		var ok bool
		if out.Path, ok = n.replayPath(); !ok {
			return fileshare.Change{}
		}
	}
	if events&lostName != 0 && n.isRemoved() {
		out.Events |= unix.IN_DELETE
	}
	return out
}

// alias is a name in the mount's root that only the replayer finds.
func (n *node) alias() string { return strconv.FormatUint(n.id, 10) }

// replayPath leads from the root of the guest's mount to a directory.
func (n *node) replayPath() (string, bool) {
	way, from := n.pathFromTop()
	switch {
	case from == nil:
		return "", false
	case from.tops > 0:
		return from.topOf().fromRoot(way), true
	}
	return path.Join(from.alias(), way), true
}

func (n *node) isRemoved() bool {
	if n.tops > 0 || len(n.links) > 0 {
		return false
	}
	st, err := n.stat()
	return err == nil && st.Nlink == 0 || err != nil && n.kind != unix.S_IFDIR && !n.movedAway
}

func (n *node) guestInode() uint64 { return n.export.numbers.of(n.dev, n.ino) }
