// Package fuse holds the part of the kernel's FUSE ABI (linux/fuse.h, 7.38,
// with statx and mappings of direct files from 7.39) that the file server and
// the relay speak.
//
// go-fuse has these types too, but importing it opens pipes and /dev/null at
// start-up, in every process that the runtime's binary becomes.
package fuse

import "unsafe"

// Append appends v as the kernel lays it out. T is one of this package's
// structures, which hold only integers and have no implicit padding.
func Append[T any](b []byte, v T) []byte {
	return append(b, unsafe.Slice((*byte)(unsafe.Pointer(&v)), unsafe.Sizeof(v))...)
}

// Cut decodes a T from the start of b, if b is long enough.
func Cut[T any](b []byte) (v T, rest []byte, ok bool) {
	size := int(unsafe.Sizeof(v))
	if len(b) < size {
		return v, nil, false
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&v)), size), b)
	return v, b[size:], true
}

// The protocol's version, and the node id of a mount's root.
const (
	Major  = 7
	Minor  = 38
	RootID = 1
)

// Opcode is a request's verb.
type Opcode uint32

// The requests that the server knows.
const (
	OpLookup      Opcode = 1
	OpForget      Opcode = 2
	OpGetattr     Opcode = 3
	OpSetattr     Opcode = 4
	OpReadlink    Opcode = 5
	OpSymlink     Opcode = 6
	OpMknod       Opcode = 8
	OpMkdir       Opcode = 9
	OpUnlink      Opcode = 10
	OpRmdir       Opcode = 11
	OpRename      Opcode = 12
	OpLink        Opcode = 13
	OpOpen        Opcode = 14
	OpRead        Opcode = 15
	OpWrite       Opcode = 16
	OpStatfs      Opcode = 17
	OpRelease     Opcode = 18
	OpFsync       Opcode = 20
	OpSetxattr    Opcode = 21
	OpGetxattr    Opcode = 22
	OpListxattr   Opcode = 23
	OpRemovexattr Opcode = 24
	OpFlush       Opcode = 25
	OpInit        Opcode = 26
	OpOpendir     Opcode = 27
	OpReleasedir  Opcode = 29
	OpFsyncdir    Opcode = 30
	OpGetlk       Opcode = 31
	OpSetlk       Opcode = 32
	OpSetlkw      Opcode = 33
	OpCreate      Opcode = 35
	OpInterrupt   Opcode = 36
	OpIoctl       Opcode = 39
	OpBatchForget Opcode = 42
	OpFallocate   Opcode = 43
	OpReaddirplus Opcode = 44
	OpRename2     Opcode = 45
	OpLseek       Opcode = 46
	OpTmpfile     Opcode = 51
	OpStatx       Opcode = 52
)

// Features agreed on by OpInit.
const (
	InitAsyncRead      = 1 << 0
	InitPosixLocks     = 1 << 1
	InitBigWrites      = 1 << 5
	InitDontMask       = 1 << 6
	InitFlockLocks     = 1 << 10
	InitReaddirplus    = 1 << 13
	InitParallelDirops = 1 << 18
	InitPosixACL       = 1 << 20
	InitMaxPages       = 1 << 22
	InitCacheSymlinks  = 1 << 23
	InitKillPrivV2     = 1 << 28
	InitSetxattrExt    = 1 << 29
	InitExt            = 1 << 30

	Init2MapDirect = 1 << 4 // in Flags2
)

// Bits of SetattrIn.Valid.
const (
	SetMode     = 1 << 0
	SetUID      = 1 << 1
	SetGID      = 1 << 2
	SetSize     = 1 << 3
	SetAtime    = 1 << 4
	SetMtime    = 1 << 5
	SetAtimeNow = 1 << 7
	SetMtimeNow = 1 << 8
	SetKillPriv = 1 << 11
)

// Bits of OpenOut.Flags.
const (
	OpenDirect    = 1 << 0
	OpenKeepCache = 1 << 1
	OpenCacheDir  = 1 << 3
	OpenNoFlush   = 1 << 5
)

// Flags of single messages.
const (
	WriteCache      = 1    // IOIn.IOFlags: write-back of a mapping
	LockFlock       = 1    // LockIn.Flags: flock(2), not fcntl(2)
	FsyncData       = 1    // FsyncIn.Flags
	XattrKillSetgid = 1    // SetxattrIn.ExtFlags
	OpenForExec     = 0x20 // OpenIn.Flags: the kernel opens it to run it
	ExpireOnly      = 1    // InvalEntry.Flags
)

// Notifications, given in OutHeader.Error.
const (
	NotifyInvalInode = 2
	NotifyInvalEntry = 3
)
