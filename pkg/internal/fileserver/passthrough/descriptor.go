package passthrough

import (
	"container/list"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// access is what a descriptor is good for. Each level includes those before it.
type access uint8

const (
	pathOnly access = iota
	reading
	writing
)

func accessFor(write bool) access {
	if write {
		return writing
	}
	return reading
}

// descriptor is the one descriptor of a node. It is either cached, and may be
// closed between requests, or pinned, and counts against Limits.Descriptors.
type descriptor struct {
	node   *node
	fd     int
	access access
	// cached is its place in the cache, or nil if it is pinned.
	cached *list.Element
}

func (d *descriptor) pinned() bool { return d.cached == nil }

// trimCache closes the oldest descriptors, but for the given number. It must not
// run while any other is in use.
func (w *worker) trimCache(spare int) {
	for limit := max(w.share(w.limits.CachedDescriptors), spare); w.cache.Len() > limit; {
		w.cache.Back().Value.(*descriptor).close()
	}
}

// adopt makes fd the node's descriptor, in place of any other.
func (n *node) adopt(fd int, a access) {
	e := n.export
	if n.file != nil {
		closeFD(n.file.fd)
		e.cursors.Drop(n.file.fd)
	} else {
		n.file = &descriptor{node: n}
		n.file.cached = e.cache.PushFront(n.file)
		n.countDescriptors(1)
	}
	n.file.fd, n.file.access = fd, a
	n.file.reconsider()
	if a == writing && !e.seesOpens() {
		e.deferred.writable[n] = struct{}{}
		e.deferred.schedule()
	}
}

// reconsider pins the descriptor of a top, and as far as the limit allows that of a
// node that is open or that no name leads to. It caches any other. d may be nil.
func (d *descriptor) reconsider() {
	if d == nil {
		return
	}
	e := d.node.export
	switch needed := d.node.tops > 0 || d.node.handles > 0 || len(d.node.links) == 0; {
	case needed && !d.pinned() && (d.node.tops > 0 || e.spareDescriptor()):
		e.cache.Remove(d.cached)
		e.used.descriptors.add(1)
		d.cached = nil
	case !needed && d.pinned():
		d.cached = e.cache.PushFront(d)
		e.used.descriptors.add(-1)
	}
}

func (w *worker) spareDescriptor() bool { return w.used.descriptors.get() < w.limits.Descriptors }

// close accepts nil.
func (d *descriptor) close() {
	if d == nil {
		return
	}
	e := d.node.export
	if !d.pinned() {
		e.cache.Remove(d.cached)
	} else {
		e.used.descriptors.add(-1)
	}
	closeFD(d.fd)
	e.cursors.Drop(d.fd)
	delete(e.deferred.writable, d.node)
	d.node.file = nil
	d.node.countDescriptors(-1)
}

// descriptor returns a descriptor that is good for a. It stays valid until the
// end of the request, or until the node is asked for more access.
func (n *node) descriptor(a access) (int, error) {
	e := n.export
	if a == writing && n.tree.readOnly {
		return -1, unix.EROFS
	}
	if n.file == nil {
		if err := n.resolve(); err != nil {
			return -1, err
		}
	} else if !n.file.pinned() {
		e.cache.MoveToFront(n.file.cached)
	}
	if n.file.access < a {
		fd, err := n.reopen(a)
		if err != nil {
			return -1, err
		}
		n.adopt(fd, a)
	}
	return n.file.fd, nil
}

// path names the node's inode, for calls that take no O_PATH descriptor. The
// kernel jumps straight to the inode, and goes no further if it is a symlink.
func (n *node) path() (string, error) {
	fd, err := n.descriptor(pathOnly)
	return n.export.pathOf(fd), err
}

func (w *worker) pathOf(fd int) string { return w.server.fdDir + "/" + strconv.Itoa(fd) }

// reopen opens the node's inode anew. Apart from files that the server has just
// made, this is the only way that anything is opened for more than its path.
func (n *node) reopen(a access) (int, error) {
	// O_NONBLOCK keeps another process's lease from stalling the server.
	flags := unix.O_CLOEXEC | unix.O_NONBLOCK
	switch {
	case a == pathOnly:
		flags = unix.O_CLOEXEC | unix.O_PATH
	case n.kind == unix.S_IFREG && a == writing:
		flags |= unix.O_RDWR
	case n.kind == unix.S_IFREG || n.kind == unix.S_IFDIR && a == reading:
		flags |= unix.O_RDONLY
	default:
		return -1, unix.EINVAL
	}
	path, err := n.path()
	if err != nil {
		return -1, err
	}
	if a != writing || !n.awaitsCopyUp() {
		return unix.Open(path, flags, 0)
	}
	fd := -1
	err = n.export.request.paying(noGrowth, func() (err error) {
		fd, err = unix.Open(path, flags, 0)
		return err
	}, n)
	return fd, err
}

func openPath(dir int, name string) (int, error) {
	return unix.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
}

// resolve finds the node again by one of its names. ESTALE makes the guest's
// kernel look the path up afresh.
func (n *node) resolve() error {
	for _, sameTree := range [...]bool{true, false} {
		for _, link := range slices.Backward(n.links) {
			if sameTree != (link.dir.tree == n.tree) {
				continue
			}
			if fd, err := n.openAt(link); err == nil {
				if n.adopt(fd, pathOnly); !sameTree {
					n.setTree(link.dir.tree)
				}
				return nil
			}
		}
	}
	return unix.ESTALE
}

// openAt walks down from the nearest ancestor that has a descriptor.
func (n *node) openAt(link place) (int, error) {
	var way []place
	for at := range link.upward() {
		if way = append(way, at); at.dir.file != nil {
			break
		}
	}
	if way[len(way)-1].dir.file == nil {
		return -1, unix.ESTALE
	}
	fd, err := way[len(way)-1].dir.descriptor(pathOnly)
	for i := len(way) - 1; i >= 0 && err == nil; i-- {
		want, dir := n, fd
		if i > 0 {
			want = way[i-1].dir
		}
		fd, err = want.openChecked(dir, way[i].name)
		switch {
		case i == len(way)-1:
		case i == 0:
			link.dir.adopt(dir, pathOnly) // its other entries are likely next
		default:
			closeFD(dir)
		}
	}
	return fd, err
}

// openChecked opens a name, provided that it still leads to n.
func (n *node) openChecked(dir int, name string) (int, error) {
	fd, err := openPath(dir, name)
	if err != nil {
		return -1, err
	}
	if st, err := statAt(fd, ""); err != nil || n.export.identify(&st) != n.identity {
		closeFD(fd)
		return -1, unix.ESTALE
	}
	return fd, nil
}

// stopWriting gives up write access, which keeps the host from running the file
// and its watchers from hearing that it was closed.
func (n *node) stopWriting() {
	delete(n.export.deferred.writable, n)
	if n.file == nil || n.file.access != writing {
		return
	}
	if fd, err := n.reopen(pathOnly); err == nil {
		n.adopt(fd, pathOnly)
		n.export.readEvents(&ownChange{node: n, closed: true})
	}
}

// doneWriting is stopWriting unless more writes are expected. closeWritable deals
// with files that are never seen to close.
func (n *node) doneWriting() {
	if n.writers == 0 && n.export.seesOpens() {
		n.stopWriting()
	}
}

func (w *worker) closeWritable() {
	for n := range w.deferred.writable {
		n.stopWriting()
	}
}
