package passthrough

import (
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	nameEvents  = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	inodeEvents = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CLOSE_WRITE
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

// watcher is a lane's inotify instance.
type watcher struct {
	fd int // -1 if there is none
	// file is fd in Go's poller, which sets ready when there are events.
	file  *os.File
	ready atomic.Bool
	// nodes has several for a watch when exports or mounts overlap.
	nodes map[int32][]*node
	buf   []byte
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
	return watcher{fd: -1, nodes: map[int32][]*node{}, epoch: time.Now(), drains: 1}
}

// startWatching reports whether the lane has an instance, and tries to make one.
func (l *lane) startWatching() bool {
	w := &l.watcher
	if w.fd >= 0 {
		return true
	}
	fd, err := newInotify(l.limits.WatchUser)
	if err != nil {
		return false
	}
	w.fd, w.file, w.buf = fd, os.NewFile(uintptr(fd), "inotify"), make([]byte, 16<<10)
	conn, _ := w.file.SyscallConn() // it fails only for a nil file
	go func() {
		// Read returns when the file is closed.
		_ = conn.Read(func(uintptr) bool {
			w.ready.Store(true)
			l.interrupt()
			return false
		})
	}()
	return true
}

// newInotify makes an instance that counts, with its watches, against user's
// limits. The kernel goes by the calling thread's effective uid.
func newInotify(user int) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	become := func(uid int) unix.Errno {
		const same = ^uintptr(0)
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, same, uintptr(uid), same)
		return errno
	}
	if errno := become(user); errno != 0 {
		return -1, errno
	}
	defer func() { _ = become(0) }() // the real uid is always allowed
	return unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
}

func (w *watcher) close() {
	if w.file != nil {
		_ = w.file.Close()
	}
}

// isBehind reports whether there are events that have not been acted on.
func (w *watcher) isBehind() bool {
	if w.handling {
		return true
	}
	n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}}, &unix.Timespec{}, nil)
	return n != 0 || err != nil
}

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
	mask := uint32(inodeEvents)
	if n.kind == unix.S_IFDIR {
		mask |= nameEvents | unix.IN_EXCL_UNLINK
	}
	id, err := unix.InotifyAddWatch(w.fd, e.pathOf(fd), mask)
	if err != nil {
		return false
	}
	if n.watchID = int32(id); w.nodes[n.watchID] == nil {
		e.used.watches.add(1)
	}
	w.nodes[n.watchID] = append(w.nodes[n.watchID], n)
	return true
}

// watchContent watches a file whose data the guest is about to cache, in case it
// gains a link elsewhere. Half of the watches are kept for folders.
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
func (l *lane) sameWatch(n *node, fd int) bool {
	if n.watchID == 0 && !n.watch() {
		return false
	}
	id, err := unix.InotifyAddWatch(l.watcher.fd, l.pathOf(fd), inodeEvents|unix.IN_MASK_ADD)
	if err == nil && l.watcher.nodes[int32(id)] == nil {
		_, _ = unix.InotifyRmWatch(l.watcher.fd, uint32(id))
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
		n.export.used.watches.add(-1)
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
		n.links[0].dir.watchID != 0 && !n.cover
}
