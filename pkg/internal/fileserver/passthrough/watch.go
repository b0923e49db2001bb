package passthrough

import (
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
)

// filesystem says how far inotify can be relied on.
type filesystem uint8

const (
	// remote file systems change without the host's kernel knowing.
	remote filesystem = iota + 1
	local
	overlay
)

func filesystemOf(fs *unix.Statfs_t) filesystem {
	const zfsMagic = 0x2fc12fc1
	switch fs.Type {
	case unix.OVERLAYFS_SUPER_MAGIC:
		return overlay
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.RAMFS_MAGIC,
		unix.F2FS_SUPER_MAGIC, unix.BCACHEFS_SUPER_MAGIC, unix.SQUASHFS_MAGIC, unix.EROFS_SUPER_MAGIC_V1, zfsMagic:
		return local
	}
	return remote
}

// watcher is a worker's inotify instance.
type watcher struct {
	// inotify is nil until it is needed, and sets ready when there are events.
	inotify *inotify.Instance
	ready   atomic.Bool
	// nodes has several for a watch when exports or mounts overlap.
	nodes map[int32][]*node
	epoch time.Time
	// calmAt is the end of the penalty for the last overflow.
	calmAt time.Duration
	// moved is what the last IN_MOVED_FROM took away, for its IN_MOVED_TO.
	moved  []*node
	cookie uint32
	// peeked is what peek has found since the last drain.
	peeked map[place]identity
	// drains numbers the drain that is being handled, or else the next one.
	drains   uint64
	handling bool
}

func newWatcher() watcher {
	return watcher{nodes: map[int32][]*node{}, epoch: time.Now(), drains: 1}
}

// startWatching reports whether the worker has an instance, and tries to make one.
func (w *worker) startWatching() bool {
	if w.watcher.inotify == nil {
		// Without one, the guest only caches less.
		w.watcher.inotify, _ = inotify.Open(w.limits.WatchUser, w.hasEvents)
	}
	return w.watcher.inotify != nil
}

func (w *worker) hasEvents() {
	w.watcher.ready.Store(true)
	w.queue.Wake()
}

// isBehind reports whether there are events that have not been acted on.
func (w *watcher) isBehind() bool { return w.handling || w.inotify.Pending() }

func (w *watcher) now() time.Duration { return time.Since(w.epoch) }

// watch tries to give the node a watch of its own, and reports whether it has.
func (n *node) watch() bool {
	e, w := n.export, &n.export.watcher
	if e.used.watches.get() >= e.limits.Watches || n.tree.fs == remote || !e.startWatching() {
		return false
	}
	fd, err := n.descriptor(pathOnly)
	if err != nil {
		return false
	}
	mask := uint32(inotify.InodeEvents)
	if n.kind == unix.S_IFDIR {
		mask |= inotify.NameEvents | unix.IN_EXCL_UNLINK
	}
	id, err := w.inotify.Add(e.pathOf(fd), mask)
	if err != nil {
		return false
	}
	if n.watchID = id; w.nodes[n.watchID] == nil {
		e.used.watches.add(1)
	}
	w.nodes[n.watchID] = append(w.nodes[n.watchID], n)
	return true
}

// watchContent watches a file whose data the guest is about to cache, in case it
// gains a link elsewhere. Half of the watches are kept for directories.
func (n *node) watchContent() {
	if n.watchID != 0 || n.export.used.watches.get() >= n.export.limits.Watches/2 || !n.watch() {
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
func (w *worker) sameWatch(n *node, fd int) bool {
	if n.watchID == 0 && !n.watch() {
		return false
	}
	id, err := w.watcher.inotify.Add(w.pathOf(fd), inotify.InodeEvents|unix.IN_MASK_ADD)
	if err == nil && w.watcher.nodes[id] == nil {
		w.watcher.inotify.Remove(id)
	}
	return err == nil && id == n.watchID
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
		n.export.used.watches.add(-1)
		w.inotify.Remove(n.watchID)
	}
	n.watchID = 0
}

// watched reports whether a change to the node will raise an event.
func (n *node) watched() bool {
	if n.watchID != 0 {
		return true
	}
	return n.kind != unix.S_IFDIR && n.nlink == 1 && len(n.links) == 1 &&
		n.links[0].dir.watchID != 0 && !n.cover
}
