package fileshare

import "encoding/binary"

// FUSE raises no inotify event for what the server invalidates. So a thread of
// the guest, the replayer, makes the calls that raise them, and the server only
// simulates those. The replayer gives its commands by reading these
// extended attributes of the mount's root, which no container can reach.
const (
	// ReplayBegin makes the calling thread the replayer, for the changes so far. It
	// returns when the guest's caches have dropped what those made stale.
	ReplayBegin = "user.begin"
	// ReplayNext gives more of the changes, and nothing after the last.
	ReplayNext = "user.next"
	// ReplayStep, with a change's Number after it, announces that the replayer is about
	// to replay it. The server then shows it the names as they were before, and for
	// IN_CLOSE_WRITE lets no program start. It fails if the file is being run.
	ReplayStep = "user.name."
	// ReplayDone ends that, as any other command does.
	ReplayDone = "user.done"
	// ReplayEnd drops the rest, and makes the thread an ordinary one again.
	ReplayEnd = "user.end"
)

// For the announced change, the replayer finds names in the mount's root that begin with
// these. It never uses one twice.
const (
	// NameMovedIn is the file that was moved in from out of sight.
	NameMovedIn = "in."
	// NameMovedOut is missing, and takes a file that was moved out of sight.
	NameMovedOut = "out."
	// NameAside is a directory that has one of the change's names by now. The kernel
	// moves a directory to where it is looked up, along with the mounts in it.
	NameAside = "aside."
)

// ChangesSize is the room that an answer to [ReplayNext] needs.
const ChangesSize = 64 << 10

// Change is what the host has done to one name. A move is two of them in a row,
// with IN_MOVED_FROM and IN_MOVED_TO.
type Change struct {
	Number uint32
	// Events has the bits of inotify that the replayer is to raise.
	Events uint32
	// Mode is that of the file, with its type.
	Mode uint32
	// Dir, Inode and Former are inode numbers as the guest has them, or zero.
	// Former is that of a removed file which had the name.
	Dir, Inode, Former uint64
	// Path starts at the mount's root. A file that has lost its name has one there.
	// It is empty for the half of a move that is out of sight.
	Path string
}

const changeHeaderSize = 40

// Append appends the encoded change to b.
func (c Change) Append(b []byte) []byte {
	for _, word := range [...]uint32{c.Number, c.Events, c.Mode, uint32(len(c.Path))} {
		b = binary.LittleEndian.AppendUint32(b, word)
	}
	for _, number := range [...]uint64{c.Dir, c.Inode, c.Former} {
		b = binary.LittleEndian.AppendUint64(b, number)
	}
	return append(b, c.Path...)
}

// CutChange decodes the change at the start of b, if all of it is there.
func CutChange(b []byte) (c Change, rest []byte, ok bool) {
	if len(b) < changeHeaderSize {
		return c, nil, false
	}
	le := binary.LittleEndian
	end := changeHeaderSize + int(le.Uint32(b[12:]))
	if len(b) < end {
		return c, nil, false
	}
	return Change{
		Number: le.Uint32(b), Events: le.Uint32(b[4:]), Mode: le.Uint32(b[8:]),
		Dir: le.Uint64(b[16:]), Inode: le.Uint64(b[24:]), Former: le.Uint64(b[32:]),
		Path: string(b[changeHeaderSize:end]),
	}, b[end:], true
}
