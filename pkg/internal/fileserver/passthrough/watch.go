package passthrough

import (
	"bytes"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
)

const (
	nameEvents  = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	inodeEvents = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CLOSE_WRITE
	// overflowPenalty is how long timeouts stay short after events were lost.
	overflowPenalty = 2 * time.Second
)

// filesystem says how far inotify can be relied on.
type filesystem uint8

const (
	// remote file systems change without the host's kernel knowing.
	remote filesystem = iota + 1
	local
	overlay
)

func filesystemOf(fd int) filesystem {
	const zfsMagic = 0x2fc12fc1
	var fs unix.Statfs_t
	if unix.Fstatfs(fd, &fs) != nil {
		return remote
	}
	switch fs.Type {
	case unix.OVERLAYFS_SUPER_MAGIC:
		return overlay
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.RAMFS_MAGIC,
		unix.F2FS_SUPER_MAGIC, unix.BCACHEFS_SUPER_MAGIC, unix.SQUASHFS_MAGIC, unix.EROFS_SUPER_MAGIC_V1, zfsMagic:
		return local
	}
	return remote
}

// watcher is the server's inotify instance.
type watcher struct {
	fd int // -1 if there is none
	// nodes has several for a watch when exports or mounts overlap.
	nodes map[int32][]*node
	buf   []byte
	epoch time.Time
	// calmAt is the end of the penalty for the last overflow.
	calmAt time.Duration
	// moved is what the last IN_MOVED_FROM took away, for its IN_MOVED_TO.
	moved  []*node
	cookie uint32
}

func newWatcher(enabled bool) watcher {
	w := watcher{fd: -1, nodes: map[int32][]*node{}, buf: make([]byte, 16<<10), epoch: time.Now()}
	if enabled {
		// If the host has run out of instances, everything is unwatched.
		if fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err == nil {
			w.fd = fd
		}
	}
	return w
}

func (w *watcher) now() time.Duration { return time.Since(w.epoch) }

// watch tries to give the node a watch of its own, and reports whether it has.
func (n *node) watch() bool {
	e, w := n.export, &n.export.watcher
	if w.fd < 0 || len(w.nodes) >= e.limits.Watches || e.mounts[n.mount] == remote {
		return false
	}
	fd, err := n.descriptor(pathOnly)
	if err != nil {
		return false
	}
	mask := uint32(inodeEvents)
	if n.kind == unix.S_IFDIR {
		mask |= nameEvents | unix.IN_EXCL_UNLINK
	}
	id, err := unix.InotifyAddWatch(w.fd, e.pathOf(fd), mask)
	if err != nil {
		return false
	}
	n.watchID = int32(id)
	w.nodes[n.watchID] = append(w.nodes[n.watchID], n)
	return true
}

// watchContent watches a file whose data the guest is about to cache, in case it
// gains a link elsewhere. Half of the watches are kept for folders.
func (n *node) watchContent() {
	if n.watchID != 0 || len(n.export.watcher.nodes) >= n.export.limits.Watches/2 || !n.watch() {
		return
	}
	if st, err := n.stat(); err == nil {
		if n.differs(&st) || n.nlink != st.Nlink || n.mode != st.Mode {
			n.invalidate(true)
		}
		n.record(&st)
	}
}

// sameWatch reports whether inotify takes fd for n's inode.
func (s *Server) sameWatch(n *node, fd int) bool {
	if n.watchID == 0 && !n.watch() {
		return false
	}
	id, err := unix.InotifyAddWatch(s.watcher.fd, s.pathOf(fd), inodeEvents|unix.IN_MASK_ADD)
	if err == nil && s.watcher.nodes[int32(id)] == nil {
		_, _ = unix.InotifyRmWatch(s.watcher.fd, uint32(id))
	}
	return err == nil && int32(id) == n.watchID
}

func (n *node) unwatch() {
	if n.watchID == 0 {
		return
	}
	w := &n.export.watcher
	// A copy, since an event may be working through the old list.
	rest := slices.DeleteFunc(slices.Clone(w.nodes[n.watchID]), func(other *node) bool { return other == n })
	if w.nodes[n.watchID] = rest; len(rest) == 0 {
		delete(w.nodes, n.watchID)
		_, _ = unix.InotifyRmWatch(w.fd, uint32(n.watchID)) // gone already if the inode is
	}
	n.watchID = 0
}

// watched reports whether a change to the node will raise an event.
func (n *node) watched() bool {
	if n.watchID != 0 {
		return true
	}
	return n.kind != unix.S_IFDIR && n.nlink == 1 && len(n.links) == 1 &&
		n.links[0].dir.watchID != 0 && n.links[0].dir.mount == n.mount
}

// ownChange describes what the server has just done for the guest, whose kernel
// knows of it. inotify does not say who caused an event, so the events that the
// change must raise are crossed off, and any others are the host's.
type ownChange struct {
	// node had its attributes changed, and perhaps its data; or it was closed.
	node          *node
	wrote, closed bool
	names         []nameChange

	// A write is reported to the folder's watch and then to the file's. inotify
	// merges an event only with an equal one just before it, so while there are
	// both, two writes show as two.
	viaFolder, viaFile int
}

type nameChange struct {
	place
	mask uint32
}

func (c *ownChange) crossOffName(p place, mask uint32) bool {
	if c == nil {
		return false
	}
	i := slices.Index(c.names, nameChange{p, mask})
	if i >= 0 {
		c.names[i] = nameChange{}
	}
	return i >= 0
}

// crossOff returns the events on n that the change does not explain.
func (c *ownChange) crossOff(n *node, mask uint32, viaFolder bool) uint32 {
	if c == nil || c.node != n {
		return mask
	}
	if c.closed {
		return mask &^ unix.IN_CLOSE_WRITE
	}
	if c.wrote && mask&unix.IN_MODIFY != 0 {
		count := &c.viaFile
		if viaFolder {
			count = &c.viaFolder
		}
		if *count++; *count == 1 {
			mask &^= unix.IN_MODIFY
		}
	}
	return mask &^ unix.IN_ATTRIB
}

// readEvents acts on the events that are queued. own may be nil.
func (s *Server) readEvents(own *ownChange) {
	// The kernel's queue is shorter than this by default, and a host that writes
	// without pause must not keep the loop here.
	const maxReads, largestEvent = 1024, unix.SizeofInotifyEvent + unix.NAME_MAX + 1
	w := &s.watcher
	for i := 0; i < maxReads && w.fd >= 0; i++ {
		n, err := unix.Read(w.fd, w.buf)
		if err != nil {
			break
		}
		for b := w.buf[:n]; len(b) > 0; {
			event, rest, _ := wire.Cut[unix.InotifyEvent](b)
			name, _, _ := bytes.Cut(rest[:event.Len], []byte{0})
			b = rest[event.Len:]
			s.handleEvent(event, string(name), own)
		}
		if n <= len(w.buf)-largestEvent {
			break
		}
	}
	if own != nil && own.wrote && own.node.nlink > 0 && (own.viaFolder == 0 || own.viaFile == 0) {
		own.node.distrust() // a host write could have been merged with this one
	}
}

func (s *Server) handleEvent(event unix.InotifyEvent, name string, own *ownChange) {
	w := &s.watcher
	if event.Mask&unix.IN_Q_OVERFLOW != 0 {
		w.calmAt = w.now() + overflowPenalty
		s.invalidateAll()
		return
	}
	if event.Mask&unix.IN_MOVED_FROM != 0 {
		w.moved, w.cookie = w.moved[:0], event.Cookie
	}
	for _, n := range w.nodes[event.Wd] {
		p := place{n, name}
		switch {
		case event.Mask&unix.IN_IGNORED != 0:
			n.unwatch()
			if n.nlink > 0 {
				n.unindex()
				n.invalidate(true)
			}
		case event.Mask&nameEvents != 0:
			if !own.crossOffName(p, event.Mask&nameEvents) {
				s.nameChanged(p, event)
			}
		case name == "":
			n.changed(own.crossOff(n, event.Mask, false))
		case n.entries[name] != nil:
			child := n.entries[name]
			child.changed(own.crossOff(child, event.Mask, true))
		}
	}
}

// changed acts on what the host did to a node. Closing counts as writing,
// because writes through a mapping raise no event.
func (n *node) changed(mask uint32) {
	if mask&inodeEvents != 0 {
		n.invalidate(mask&(unix.IN_MODIFY|unix.IN_CLOSE_WRITE) != 0)
	}
}

// nameChanged acts on a name that the host has made, removed or moved.
func (s *Server) nameChanged(p place, event unix.InotifyEvent) {
	e, w := p.dir.export, &s.watcher
	// Expiring takes the folder's lock, and so waits for a listing in progress.
	if _, known := p.dir.entries[p.name]; known || p.dir.dataCached {
		p.expire()
	}
	p.dir.invalidate(true)
	now, exists := p.peek()
	if old := p.dir.entries[p.name]; old != nil {
		old.invalidate(old.watchID == 0)
		if exists && now == old.identity {
			return // the guest looked the name up after the change
		}
	}
	if old := p.clear(); old != nil && event.Mask&unix.IN_MOVED_FROM != 0 {
		w.moved = append(w.moved, old)
	} else if old != nil {
		old.removed()
	}
	if linked := e.inodes[now]; linked != nil && linked.watchID == 0 && event.Mask&unix.IN_CREATE != 0 {
		linked.watch()
		linked.invalidate(true)
	}
	if event.Mask&unix.IN_MOVED_TO != 0 && event.Cookie == w.cookie {
		for _, n := range w.moved {
			if e.nodes[n.id] == n && e.used.links < e.limits.Nodes {
				p.set(n)
			}
		}
	}
}

// removed follows the host's removal of one of the node's names.
func (n *node) removed() {
	if n.kind == unix.S_IFDIR || n.nlink == 1 && !n.livesOn() {
		n.unindex()
	}
	// A descriptor would keep the file's blocks allocated. In a root, though, the
	// guest may have the file open unannounced.
	if n.handles == 0 && n.kind == unix.S_IFREG && !n.export.key.root {
		n.file.close()
	}
}

// livesOn reports whether a file that has lost its last known name may have
// another, as after an exchange. A second node for it would give the guest two
// caches of one file. Only its own watch can tell when its number is free.
func (n *node) livesOn() bool {
	if n.watchID == 0 || n.file == nil {
		return n.watchID != 0
	}
	st, err := statAt(n.file.fd, "")
	return err == nil && st.Nlink > 0
}
