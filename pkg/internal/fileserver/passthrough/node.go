package passthrough

import (
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/filelock"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// identity tells host inodes apart.
type identity struct {
	dev, ino uint64
	birth    int64
	kind     uint16
	// cover is set for what hides a mount point. Any one of a kind is as good as another.
	cover bool
}

func numberOf(st *unix.Statx_t) identity {
	return identity{dev: unix.Mkdev(st.Dev_major, st.Dev_minor), ino: st.Ino, kind: st.Mode & unix.S_IFMT}
}

// identify adds the time of birth, since file systems reuse numbers at once.
// Overlayfs changes it when it copies up a file and the directories above it.
func (e *export) identify(st *unix.Statx_t) identity {
	id, t := numberOf(st), e.mounts[st.Mnt_id]
	if st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 && (t == nil || t.withdrawn) {
		return identity{ino: 1, kind: id.kind, cover: true}
	}
	if st.Mask&unix.STATX_BTIME != 0 && t != nil && t.fs != overlay {
		id.birth = nanoseconds(st.Btime)
	}
	return id
}

func nanoseconds(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

// statAt describes a name in dir, or dir itself. It follows no symlink.
func statAt(dir int, name string) (st unix.Statx_t, err error) {
	err = unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT,
		unix.STATX_BASIC_STATS|unix.STATX_BTIME|unix.STATX_MNT_ID, &st)
	return st, err
}

// place is a name in a directory.
type place struct {
	dir  *node
	name string
}

// upward yields p and then the place of each directory above it. Renames on the host
// can leave the recorded places in a circle, which ends at a directory that has one.
func (p place) upward() iter.Seq[place] {
	return func(yield func(place) bool) {
		for at, steps := p, len(p.dir.export.nodes); yield(at) && len(at.dir.links) > 0 && steps > 0; steps-- {
			at = at.dir.lastPlace()
		}
	}
}

// lastPlace is for a node that has links.
func (n *node) lastPlace() place { return n.links[len(n.links)-1] }

// node is a host inode that the guest knows by a number.
type node struct {
	identity
	export *export
	// tree is the one that its descriptor comes from.
	tree    *tree
	id      uint64
	lookups uint64
	// links are the places where it was last seen. They find it again once its
	// descriptor has been closed.
	links []place
	// entries holds the names in a directory that the guest may have cached, with
	// nil for those that it was told do not exist.
	entries map[string]*node

	file             *descriptor
	locks            *filelock.File
	handles, writers int32
	// descriptors counts file, and those of the locks.
	descriptors int32
	// maker is the thread that has made the file, until it is closed or may have got capabilities.
	maker uint32
	// nextWrite is where the last write ended.
	nextWrite int64
	// runners counts the handles of programs that are being run, and tops the trees
	// that it is the top of.
	runners, tops int32
	watchID       int32

	// The state last seen on the host.
	nlink       uint32
	size, mtime int64
	mode        uint16

	// attrsCached and dataCached say what the guest may hold.
	attrsCached, dataCached bool
	// hostWrites says that someone other than the guest has been seen to write it.
	hostWrites bool
	// mapped says that it has changed with no event, as by a store to a mapping on
	// the host, and has not been closed there since.
	mapped bool
	// movedAway says that the last name that the host took from it was by a rename.
	movedAway bool
	// locked says that a POSIX lock has been taken on it.
	locked bool
	// system marks the directories of a root that hold its programs, libraries and
	// headers, and what is in them, until the host changes one.
	system bool
	// contestedUntil ends the time, after the host has replaced a name in a
	// directory, for which the guest caches none of its names.
	contestedUntil time.Duration
	// introduced is when the guest was first told of it, on the watcher's clock.
	introduced time.Duration
	// racedIn is the last drain whose events may be older than one of its links.
	racedIn uint64
}

func (e *export) newNode(id uint64, t *tree, st *unix.Statx_t) *node {
	n := &node{identity: e.identify(st), export: e, tree: t, id: id, introduced: e.watcher.now()}
	if n.record(st); !n.cover {
		e.inodes[n.identity] = n
	}
	e.nodes[id] = n
	e.used.nodes.add(1)
	return n
}

// isRunning accepts nil.
func (n *node) isRunning() bool { return n != nil && n.runners > 0 }

func (n *node) record(st *unix.Statx_t) {
	n.nlink, n.size, n.mtime, n.mode = st.Nlink, int64(st.Size), nanoseconds(st.Mtime), st.Mode
	// Overlayfs can give a file a new identity when it copies it up. An unlinked
	// file's number is about to be reused.
	if n.setIdentity(n.export.identify(st)); st.Nlink == 0 {
		n.unindex()
	}
	n.noteLinks(st)
	if st.Nlink > 0 && !n.cover && n.export.inodes[n.identity] == nil {
		n.export.inodes[n.identity] = n
	}
}

func (n *node) unindex() {
	if n.export.inodes[n.identity] == n {
		delete(n.export.inodes, n.identity)
	}
}

// room reports whether one more node and name fit. It asks the guest to make
// room well before they do not.
func (w *worker) room() bool {
	count := max(w.used.nodes.get(), w.used.links.get())
	if count >= w.limits.Nodes/2 && (count >= w.pruneAt || time.Since(w.prunedAt) > tidyInterval) {
		w.pruneAt, w.prunedAt = count+w.limits.Nodes/8, time.Now()
		w.server.mu.Lock()
		for id := range w.server.exports {
			w.notices = fileshare.Frame{Kind: fileshare.KindPrune, Export: id}.Append(w.notices)
		}
		w.server.mu.Unlock()
	}
	return count < w.limits.Nodes
}

// find returns the node for what is at p, making one if need be, with its state.
// The caller must pass it to entry, which gives the guest a reference.
func (e *export) find(p place) (*node, unix.Statx_t, error) {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return nil, unix.Statx_t{}, err
	}
	if p.isReserved() || p.dir.checkPublic(unix.S_IXOTH) != nil {
		return nil, unix.Statx_t{}, unix.ENOENT
	}
	// The descriptor keeps the file within reach if the host replaces it next.
	fd, err := openPath(dir, p.name)
	if err != nil {
		return nil, unix.Statx_t{}, err
	}
	st, err := statAt(fd, "")
	if err == nil && e.key.public && !IsPublic(st.Mode) {
		err = unix.ENOENT
	}
	if err != nil {
		closeFD(fd)
		return nil, st, err
	}
	id := e.identify(&st)
	n := p.dir.entries[p.name]
	if n == nil || n.identity != id {
		if !e.room() {
			closeFD(fd)
			return nil, st, unix.ENFILE
		}
		if n != nil {
			n.displace()
		}
		if n = e.inodes[id]; n == nil || n.separateFrom(fd, &st) {
			e.lastID++
			n = e.newNode(e.lastID|p.systemBit(id.kind), p.dir.tree, &st)
			n.system = p.isSystem()
		}
		p.set(n)
	}
	e.changes.MarkSeen(p)
	e.replay.round.MarkSeen(p)
	delete(e.replay.aside, n)
	if e.deferred.recent[n].vacated.dir != nil {
		n.noteChange(func(c *hostChange) { c.vacated = place{} })
	}
	if n.follow(p); n.file == nil && n.tree == p.dir.tree {
		n.adopt(fd, pathOnly)
	} else {
		closeFD(fd)
	}
	// A parent's watch misses changes inside a directory, through another link or
	// to a file mounted over the name. Look again once the watch is in place.
	if n.watchID == 0 && (id.kind == unix.S_IFDIR || st.Nlink > 1 || id.cover) && n.watch() {
		if again, err := n.stat(); err == nil {
			st = again
		}
	}
	n.observe(&st)
	return n, st, nil
}

// separateFrom reports whether a file with n's identity is another one all the
// same. On overlayfs, hard links of a lower layer part when one is written to.
// They are separate inodes to inotify from the start.
func (n *node) separateFrom(fd int, st *unix.Statx_t) bool {
	return st.Nlink > 1 && n.kind != unix.S_IFDIR && !n.tree.readOnly && n.tree.fs == overlay && !n.export.sameWatch(n, fd)
}

// set records that the guest may cache n at p. Nil stands for absence.
func (p place) set(n *node) {
	old, known := p.dir.entries[p.name]
	if known && old == n {
		return
	}
	p.clear()
	if p.dir.entries == nil {
		p.dir.entries = map[string]*node{}
	}
	p.dir.entries[p.name] = n
	if n == nil {
		p.dir.export.absent++
		return
	}
	p.dir.export.used.links.add(1)
	n.links = append(n.links, p)
	if w := &p.dir.export.watcher; w.isBehind() {
		n.racedIn = w.drains
	}
	n.file.reconsider()
}

// clear forgets p, and returns the node that was there.
func (p place) clear() *node {
	n, known := p.dir.entries[p.name]
	if !known {
		return nil
	}
	delete(p.dir.entries, p.name)
	if n == nil {
		p.dir.export.absent--
		return nil
	}
	p.dir.export.used.links.add(-1)
	if deferred := &p.dir.export.deferred; p.dir.lookups == 0 && p.dir.tops == 0 {
		deferred.emptied[p.dir] = struct{}{}
		deferred.schedule()
	}
	// From the end, where destroy takes them.
	for i, link := range slices.Backward(n.links) {
		if link == p {
			n.links = slices.Delete(n.links, i, i+1)
			break
		}
	}
	n.file.reconsider()
	if !n.watched() {
		n.distrust()
	}
	return n
}

// forget takes back references. The count is the server's own: a guest that
// gives back more than it has only loses the node.
func (e *export) forget(r *request) {
	drop := func(f fuse.Forget) {
		if n := e.nodes[f.Node]; n != nil {
			n.lookups -= min(f.Lookups, n.lookups)
			n.collect()
		}
	}
	count, err := fuse.Take[uint64](&r.Body)
	if err != nil {
		return
	}
	if r.Opcode == fuse.OpForget {
		drop(fuse.Forget{Node: r.Node, Lookups: count})
		return
	}
	for f, err := fuse.Take[fuse.Forget](&r.Body); err == nil; f, err = fuse.Take[fuse.Forget](&r.Body) {
		drop(f)
	}
}

// collect destroys the node, which may be nil, if the guest has no more use for it.
func (n *node) collect() {
	if n != nil && n.export.knows(n) && n.lookups == 0 && n.handles == 0 && n.tops == 0 && !n.leadsToANode() {
		n.destroy()
	}
}

// collectEmptied also takes the directories above, which come into the set as it goes.
func (w *worker) collectEmptied() {
	for len(w.deferred.emptied) > 0 {
		for n := range w.deferred.emptied {
			delete(w.deferred.emptied, n)
			n.collect()
		}
	}
}

func (n *node) destroy() {
	e := n.export
	n.unwatch()
	n.locks.Unreserve()
	n.file.close()
	for len(n.links) > 0 {
		n.lastPlace().clear()
	}
	for name := range n.entries {
		place{n, name}.clear()
	}
	n.unindex()
	delete(e.deferred.volatile, n)
	delete(e.deferred.recent, n)
	delete(e.deferred.emptied, n)
	delete(e.lower.superseded, n)
	delete(e.nodes, n.id)
	e.used.nodes.add(-1)
}

// knows reports whether the guest still has a node, which may be nil.
func (e *export) knows(n *node) bool { return n != nil && e.nodes[n.id] == n }

// leadsToANode reports whether a directory holds something that the guest remembers.
// A watch pins an inode in the guest, but not the directories above it.
func (n *node) leadsToANode() bool {
	if !n.export.seesOpens() {
		return false
	}
	for _, child := range n.entries {
		if child != nil {
			return true
		}
	}
	return false
}

func (p place) stat() (unix.Statx_t, error) {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return unix.Statx_t{}, err
	}
	return statAt(dir, p.name)
}
