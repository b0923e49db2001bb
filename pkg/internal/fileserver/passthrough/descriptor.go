package passthrough

import (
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

// descriptor is the one descriptor of a node. It is either cached, and may be
// closed between requests, or pinned, and counts against Limits.Descriptors.
type descriptor struct {
	node         *node
	fd           int
	access       access
	pinned       bool
	newer, older *descriptor
}

// descriptorCache lists the cached descriptors by last use.
type descriptorCache struct {
	newest, oldest *descriptor
	count          int
}

func (c *descriptorCache) push(d *descriptor) {
	d.newer, d.older = nil, c.newest
	if c.newest != nil {
		c.newest.newer = d
	} else {
		c.oldest = d
	}
	c.newest = d
	c.count++
}

func (c *descriptorCache) remove(d *descriptor) {
	if d.newer != nil {
		d.newer.older = d.older
	} else {
		c.newest = d.older
	}
	if d.older != nil {
		d.older.newer = d.newer
	} else {
		c.oldest = d.newer
	}
	c.count--
}

// trimCache closes the oldest descriptors, but for the given number. It must not
// run while any other is in use.
func (l *lane) trimCache(spare int) {
	for limit := max(l.share(l.limits.CachedDescriptors), spare); l.cache.count > limit; {
		l.cache.oldest.close()
	}
}

// adopt makes fd the node's descriptor, in place of any other.
func (n *node) adopt(fd int, a access) {
	e := n.export
	if n.file != nil {
		closeFD(n.file.fd)
		e.cursors.drop(n)
	} else {
		n.file = &descriptor{node: n}
		e.cache.push(n.file)
	}
	n.file.fd, n.file.access = fd, a
	n.file.reconsider()
	if a == writing && !e.seesOpens() {
		e.chores.writable[n] = struct{}{}
		e.chores.schedule()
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
	case needed && !d.pinned && (d.node.tops > 0 || e.spareDescriptor()):
		e.cache.remove(d)
		e.used.descriptors.add(1)
		d.pinned = true
	case !needed && d.pinned:
		e.cache.push(d)
		e.used.descriptors.add(-1)
		d.pinned = false
	}
}

func (l *lane) spareDescriptor() bool { return l.used.descriptors.get() < l.limits.Descriptors }

// close accepts nil.
func (d *descriptor) close() {
	if d == nil {
		return
	}
	e := d.node.export
	if !d.pinned {
		e.cache.remove(d)
	} else {
		e.used.descriptors.add(-1)
	}
	closeFD(d.fd)
	e.cursors.drop(d.node)
	delete(e.chores.writable, d.node)
	d.node.file = nil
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
	} else if !n.file.pinned {
		e.cache.remove(n.file)
		e.cache.push(n.file)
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

func (l *lane) pathOf(fd int) string { return l.server.fdDir + "/" + strconv.Itoa(fd) }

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
	return unix.Open(path, flags, 0)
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
	way := []place{link}
	for dir := link.dir; dir.file == nil; dir = way[len(way)-1].dir {
		// Renames on the host can leave the recorded places in a circle.
		if len(dir.links) == 0 || len(way) > len(n.export.nodes) {
			return -1, unix.ESTALE
		}
		way = append(way, dir.links[len(dir.links)-1])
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
	delete(n.export.chores.writable, n)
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

func (l *lane) closeWritable() {
	for n := range l.chores.writable {
		n.stopWriting()
	}
}
