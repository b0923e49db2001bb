package fuse

import "golang.org/x/sys/unix"

// InHeader starts a request.
type InHeader struct {
	Len           uint32
	Opcode        Opcode
	Unique, Node  uint64
	UID, GID, PID uint32
	_             uint32
}

// OutHeader starts a reply or a notification.
type OutHeader struct {
	Len    uint32
	Error  int32
	Unique uint64
}

// InitIn is the part of fuse_init_in that every version has.
type InitIn struct{ Major, Minor, MaxReadahead, Flags uint32 }

// InitOut is fuse_init_out.
type InitOut struct {
	Major, Minor, MaxReadahead, Flags  uint32
	MaxBackground, CongestionThreshold uint16
	MaxWrite, TimeGran                 uint32
	MaxPages, _                        uint16
	Flags2                             uint32
	_                                  [7]uint32
}

// Attr is fuse_attr.
type Attr struct {
	Ino, Size, Blocks                       uint64
	Atime, Mtime, Ctime                     int64
	AtimeNsec, MtimeNsec, CtimeNsec         uint32
	Mode, Nlink, UID, GID, Rdev, Blksize, _ uint32
}

// EntryOut is fuse_entry_out. Node 0 says that the name does not exist.
type EntryOut struct {
	Node, _                   uint64
	EntrySeconds, AttrSeconds uint64
	EntryNsec, AttrNsec       uint32
	Attr                      Attr
}

// AttrOut is fuse_attr_out.
type AttrOut struct {
	Seconds uint64
	Nsec, _ uint32
	Attr    Attr
}

// StatxOut is fuse_statx_out, whose fuse_statx has the layout of struct statx.
type StatxOut struct {
	Seconds uint64
	Nsec, _ uint32
	_       [2]uint64
	Stat    unix.Statx_t
}

// Forget is fuse_forget_one.
type Forget struct{ Node, Lookups uint64 }

// Count is the body of fuse_batch_forget_in, fuse_write_out, fuse_getxattr_in
// and fuse_getxattr_out.
type Count struct{ N, _ uint32 }

// SetattrIn is fuse_setattr_in.
type SetattrIn struct {
	Valid, _                uint32
	Handle, Size, _         uint64
	Atime, Mtime, _         int64
	AtimeNsec, MtimeNsec, _ uint32
	Mode, _, UID, GID, _    uint32
}

// OnlyTimes reports whether it changes nothing else of a file that has this owner, and no setuid bit.
func (in SetattrIn) OnlyTimes(uid, gid uint32) bool {
	return in.Valid&^(SetAtime|SetMtime|SetAtimeNow|SetMtimeNow|SetUID|SetGID|SetKillPriv) == 0 &&
		(in.Valid&SetUID == 0 || in.UID == uid) && (in.Valid&SetGID == 0 || in.GID == gid)
}

// MknodIn is fuse_mknod_in.
type MknodIn struct{ Mode, Rdev, Umask, _ uint32 }

// MkdirIn is fuse_mkdir_in.
type MkdirIn struct{ Mode, Umask uint32 }

// RenameIn is fuse_rename2_in.
type RenameIn struct {
	NewDir   uint64
	Flags, _ uint32
}

// OpenIn is fuse_open_in.
type OpenIn struct{ Flags, _ uint32 }

// CreateIn is fuse_create_in.
type CreateIn struct{ Flags, Mode, Umask, _ uint32 }

// OpenOut is fuse_open_out.
type OpenOut struct {
	Handle   uint64
	Flags, _ uint32
}

// ReleaseIn is fuse_release_in. Apart from Flags, fuse_flush_in has its layout too.
type ReleaseIn struct {
	Handle    uint64
	Flags, _  uint32
	LockOwner uint64
}

// IOIn is fuse_read_in and fuse_write_in.
type IOIn struct {
	Handle        uint64
	Offset        int64
	Size, IOFlags uint32
	_             uint64
	OpenFlags, _  uint32
}

// FsyncIn is fuse_fsync_in.
type FsyncIn struct {
	Handle   uint64
	Flags, _ uint32
}

// FallocateIn is fuse_fallocate_in.
type FallocateIn struct {
	Handle         uint64
	Offset, Length int64
	Mode, _        uint32
}

// LseekIn is fuse_lseek_in.
type LseekIn struct {
	Handle    uint64
	Offset    int64
	Whence, _ uint32
}

// SetxattrIn is fuse_setxattr_in, in its extended form.
type SetxattrIn struct{ Size, Flags, ExtFlags, _ uint32 }

// Lock is fuse_file_lock. End is inclusive.
type Lock struct {
	Start, End int64
	Type, PID  uint32
}

// LockIn is fuse_lk_in.
type LockIn struct {
	Handle, Owner uint64
	Lock          Lock
	Flags, _      uint32
}

// StatfsOut is fuse_statfs_out.
type StatfsOut struct {
	Blocks, Bfree, Bavail, Files, Ffree uint64
	Bsize, NameLen, Frsize              uint32
	_                                   [7]uint32
}

// Dirent is fuse_dirent without its name.
type Dirent struct {
	Ino           uint64
	Next          int64
	NameLen, Type uint32
}

// InvalInode is fuse_notify_inval_inode_out. A negative Offset spares the data.
type InvalInode struct {
	Node           uint64
	Offset, Length int64
}

// InvalEntry is fuse_notify_inval_entry_out.
type InvalEntry struct {
	Parent         uint64
	NameLen, Flags uint32
}
