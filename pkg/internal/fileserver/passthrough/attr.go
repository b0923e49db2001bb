package passthrough

import (
	"errors"
	"math"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// inodeNumbers folds the inode numbers of an export's subvolumes and covers into
// one range, since the guest sees one device. It maps a device and a number's top
// 16 bits to new top bits. The first to come gets zero, so that most exports
// keep the host's numbers.
type inodeNumbers map[[2]uint64]uint64

func (m inodeNumbers) of(dev, ino uint64) uint64 {
	const low = 48
	key := [2]uint64{dev, ino >> low}
	prefix, ok := m[key]
	if !ok {
		if prefix = uint64(len(m)); prefix < math.MaxUint16 {
			m[key] = prefix
		}
	}
	return prefix<<low | ino&(1<<low-1)
}

// attr converts the node's state for the guest to cache.
func (n *node) attr(st *unix.Statx_t) fuse.Attr {
	n.attrsCached = true
	return fuse.Attr{
		Ino: n.guestInode(), Size: st.Size, Blocks: st.Blocks,
		Atime: st.Atime.Sec, AtimeNsec: st.Atime.Nsec,
		Mtime: st.Mtime.Sec, MtimeNsec: st.Mtime.Nsec,
		Ctime: st.Ctime.Sec, CtimeNsec: st.Ctime.Nsec,
		Mode: uint32(st.Mode), Nlink: st.Nlink, UID: st.Uid, GID: st.Gid,
		Rdev: uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		// Programs size their buffers by this, and each write is a round trip.
		Blksize: 64 << 10,
	}
}

// entry gives the guest a reference to the node, which it found in dir. Nil stands
// for a virtual one.
func (n *node) entry(dir *node, st *unix.Statx_t) fuse.EntryOut {
	if n.lookups++; n.lookups == 1 {
		n.introduced = n.export.watcher.now()
	}
	out := fuse.EntryOut{Node: n.id, Attr: n.attr(st)}
	out.EntrySeconds, out.EntryNsec = split(nameTimeout(dir, n))
	out.AttrSeconds, out.AttrNsec = split(n.timeout())
	return out
}

func (n *node) stat() (unix.Statx_t, error) {
	fd, err := n.descriptor(pathOnly)
	if err != nil {
		return unix.Statx_t{}, err
	}
	return statAt(fd, "")
}

// settle follows a change that the server made to the node for the guest.
func (n *node) settle(wrote bool) (unix.Statx_t, error) {
	n.export.readEvents(&ownChange{node: n, wrote: wrote})
	st, err := n.stat()
	if err == nil {
		n.record(&st)
	}
	return st, err
}

func (e *export) lookup(r *request) error {
	name, err := r.Body.LastName()
	if err != nil {
		return err
	}
	p := place{r.node, name}
	n, st, err := e.find(p)
	if err == nil {
		e.server.retries.Found(r.PID, p)
		return reply(e, n.entry(p.dir, &st))
	}
	if !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err := p.revalidateMiss(r); err != nil {
		return err
	}
	if gone := p.dir.entries[name]; gone != nil {
		gone.displace()
	}
	timeout := nameTimeout(p.dir, nil)
	if timeout == 0 || p.dir.watchID == 0 {
		p.clear()
	} else {
		if e.absent >= e.share(maxAbsentNames) {
			e.expireAbsent()
		}
		p.set(nil)
	}
	var absent fuse.EntryOut
	absent.EntrySeconds, absent.EntryNsec = split(timeout)
	return reply(e, absent)
}

func (e *export) getattr(r *request) error {
	st, err := r.node.stat()
	if err != nil {
		return err
	}
	r.node.observe(&st)
	return r.node.replyAttr(&st)
}

// statx is getattr with the time of birth. The guest uses it only for that.
func (e *export) statx(r *request) error {
	st, err := r.node.stat()
	if err != nil {
		return err
	}
	r.node.observe(&st)
	attr := r.node.attr(&st)
	out := fuse.StatxOut{Stat: unix.Statx_t{
		Mask: unix.STATX_BASIC_STATS | st.Mask&unix.STATX_BTIME, Blksize: attr.Blksize, Ino: attr.Ino,
		Nlink: st.Nlink, Uid: st.Uid, Gid: st.Gid, Mode: st.Mode, Size: st.Size, Blocks: st.Blocks,
		Atime: st.Atime, Btime: st.Btime, Ctime: st.Ctime, Mtime: st.Mtime,
		Rdev_major: st.Rdev_major, Rdev_minor: st.Rdev_minor,
	}}
	out.Seconds, out.Nsec = split(r.node.timeout())
	return reply(e, out)
}

func (n *node) replyAttr(st *unix.Statx_t) error {
	out := fuse.AttrOut{Attr: n.attr(st)}
	out.Seconds, out.Nsec = split(n.timeout())
	return reply(n.export, out)
}

func (e *export) setattr(r *request, in fuse.SetattrIn) error {
	n := r.node
	if in.Valid&fuse.SetSize != 0 {
		defer n.doneWriting()
		if err := n.truncate(r, int64(in.Size)); err != nil {
			return err
		}
	}
	if in.Valid&(fuse.SetMode|fuse.SetUID|fuse.SetGID|fuse.SetAtime|fuse.SetMtime) != 0 {
		if err := r.paying(noGrowth, func() error { return n.setMetadata(&in) }, n); err != nil {
			return err
		}
	}
	// inotify reports a change of mtime alone as a write.
	st, err := n.settle(in.Valid&(fuse.SetAtime|fuse.SetMtime|fuse.SetSize) == fuse.SetMtime)
	if err != nil {
		return err
	}
	r.forecastNew(n, &st)
	return n.replyAttr(&st)
}

func (n *node) setMetadata(in *fuse.SetattrIn) error {
	fd, err := n.descriptor(pathOnly)
	if err != nil {
		return err
	}
	path := n.export.pathOf(fd)
	if in.Valid&(fuse.SetMode|fuse.SetUID|fuse.SetGID) != 0 {
		if err := n.disarm(); err != nil {
			return err
		}
	}
	if in.Valid&(fuse.SetUID|fuse.SetGID) != 0 {
		uid, gid := -1, -1
		if in.Valid&fuse.SetUID != 0 {
			uid = int(in.UID)
		}
		if in.Valid&fuse.SetGID != 0 {
			gid = int(in.GID)
		}
		if err := unix.Fchownat(fd, "", uid, gid, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
	}
	if in.Valid&fuse.SetMode != 0 {
		if n.kind == unix.S_IFLNK {
			return unix.EOPNOTSUPP
		}
		chmod := func() error { return unix.Chmod(path, n.export.allowedMode(n.kind, in.Mode)) }
		if in.Mode&unix.S_ISGID != 0 {
			err = n.asMember(chmod)
		} else {
			err = chmod()
		}
		if err != nil {
			return err
		}
	}
	// The kernel sends the time with a truncation, which has set it already.
	if in.Valid&(fuse.SetAtime|fuse.SetMtime) == 0 || in.Valid&fuse.SetSize != 0 && in.Valid&fuse.SetMtimeNow != 0 {
		return nil
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{
		timespec(in.Valid&fuse.SetAtime != 0, in.Valid&fuse.SetAtimeNow != 0, in.Atime, in.AtimeNsec),
		timespec(in.Valid&fuse.SetMtime != 0, in.Valid&fuse.SetMtimeNow != 0, in.Mtime, in.MtimeNsec),
	}, 0)
}

func timespec(set, now bool, sec int64, nsec uint32) unix.Timespec {
	switch {
	case !set:
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	case now:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	}
	return unix.Timespec{Sec: sec, Nsec: int64(nsec)}
}

// asMember runs f in the node's group. Without CAP_FSETID, that is what it takes
// to set or keep the setgid bit.
func (n *node) asMember(f func() error) error {
	st, err := n.stat()
	if err != nil {
		return err
	}
	return asUser(0, st.Gid, f)
}

// asUser runs f with the thread's file system ids changed.
func asUser(uid, gid uint32, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for _, id := range [...]struct {
		value uint32
		set   func(int) (int, error)
	}{{uid, unix.SetfsuidRetUid}, {gid, unix.SetfsgidRetGid}} {
		if id.value == 0 {
			continue
		}
		// The calls report no failure. They return the id that was in force.
		previous, _ := id.set(int(id.value))
		defer func() { _, _ = id.set(previous) }()
		if now, _ := id.set(-1); uint32(now) != id.value {
			return unix.EPERM
		}
	}
	return f()
}

func (e *export) readlink(r *request) error {
	fd, err := r.node.descriptor(pathOnly)
	if err != nil {
		return err
	}
	r.node.shareData()
	return e.replyWith(unix.PathMax-1, func(b []byte) (int, error) { return unix.Readlinkat(fd, "", b) })
}

func (e *export) statfs(r *request) error {
	fd, err := r.node.descriptor(pathOnly)
	if err != nil {
		return err
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil {
		return err
	}
	out := fuse.StatfsOut{
		Blocks: fs.Blocks, Bfree: fs.Bfree, Bavail: fs.Bavail, Files: fs.Files, Ffree: fs.Ffree,
		Bsize: uint32(fs.Bsize), Frsize: uint32(fs.Frsize), NameLen: uint32(fs.Namelen),
	}
	r.node.limitStatfs(&out)
	return reply(e, out)
}
