package passthrough

import (
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The root of the guest's FUSE mount is a virtual directory, as are those that lead
// from it to the tops of the export's trees. No container can reach them.
// Even a single top is not the root itself, since the guest's kernel does not cache
// the ACL of that, and would ask for it on every path that it looks up.

const (
	// firstTopID is the node of the top of an export's first tree.
	firstTopID = fuse.RootID + 1
	// virtualBit marks the ids of the other virtual directories. Below it are a tree's
	// id and the depth on its path, which takes depthBits.
	virtualBit = 1 << 63
	depthBits  = 16
	// reservedID is the virtual directory that [place.isReserved] names. No tree has the id 0.
	reservedID = virtualBit | 1
	// maxGuestPath leaves the guest room for a path's beginning.
	maxGuestPath = unix.PathMax - 64
)

// virtualPathOf ends with the path of a bind's source, since mountinfo shows it.
// That is how a CI runner learns the id of its own container.
func virtualPathOf(t *tree) []string {
	names := []string{"top" + strconv.FormatUint(uint64(t.id), 10)}
	if t.key.root || len(t.key.source) > maxGuestPath {
		return names
	}
	return append(names, strings.FieldsFunc(t.key.source, func(r rune) bool { return r == '/' })...)
}

// virtualID returns the id of the directory that holds the name at a depth of t's path.
func (t *tree) virtualID(depth int) uint64 {
	if depth == 0 {
		return fuse.RootID
	}
	return virtualBit | uint64(t.id)<<depthBits | uint64(depth)
}

// guestPath returns where the guest is to find the top. A directory has only one
// place in the guest's kernel, so one that is known within another tree must not be
// looked up in a virtual one: it would move there.
func (t *tree) guestPath() string {
	if t.top != nil && t.top.kind == unix.S_IFDIR {
		if path, from := t.top.pathFromTop(); from != nil && from.tops > 0 {
			if path = from.topOf().fromRoot(path); len(path) <= maxGuestPath && utf8.ValidString(path) {
				return path
			}
		}
	}
	return t.fromRoot("")
}

// fromRoot turns a path from the top into one from the root of the guest's mount.
func (t *tree) fromRoot(path string) string {
	return strings.TrimSuffix(strings.Join(t.virtualPath, "/")+"/"+path, "/")
}

// topOf returns a tree that the node is the top of, or nil.
func (n *node) topOf() *tree {
	if i := slices.IndexFunc(n.export.trees, func(t *tree) bool { return t.top == n }); i >= 0 {
		return n.export.trees[i]
	}
	return nil
}

// pathFromTop returns the highest node known above n, and the way down from it. It
// returns no node where renames on the host have left the places in a circle.
func (n *node) pathFromTop() (path string, from *node) {
	if len(n.links) == 0 {
		return "", n
	}
	var names []string
	length := 0
	for at := range n.lastPlace().upward() {
		if length += 1 + len(at.name); length > maxPath {
			return "", nil
		}
		from, names = at.dir, append(names, at.name)
	}
	if len(from.links) > 0 {
		return "", nil
	}
	slices.Reverse(names)
	return strings.Join(names, "/"), from
}

// virtualMode has no bits for the group, so the kernel looks for no ACL.
const virtualMode = unix.S_IFDIR | 0o505

func virtualAttr(id uint64) fuse.Attr { return fuse.Attr{Ino: id, Mode: virtualMode, Nlink: 1} }

func (e *export) replyVirtual(id uint64) error {
	seconds, _ := split(forever)
	return reply(e, fuse.EntryOut{Node: id, EntrySeconds: seconds, AttrSeconds: seconds, Attr: virtualAttr(id)})
}

// virtualDir answers for a virtual directory.
func (e *export) virtualDir(r *request) error {
	seconds, _ := split(forever)
	switch r.Opcode {
	case fuse.OpGetattr:
		return reply(e, fuse.AttrOut{Seconds: seconds, Attr: virtualAttr(r.Node)})
	case fuse.OpOpendir:
		return e.replyOpendir(false)
	case fuse.OpStatx:
		return reply(e, fuse.StatxOut{Stat: unix.Statx_t{Mask: unix.STATX_BASIC_STATS, Ino: r.Node, Mode: virtualMode, Nlink: 1}})
	case fuse.OpStatfs:
		return reply(e, fuse.StatfsOut{Bsize: 4096, NameLen: unix.NAME_MAX})
	case fuse.OpReleasedir, fuse.OpReaddirplus:
		return nil
	case fuse.OpGetxattr:
		return e.replay.command(r)
	case fuse.OpLookup:
		peek := r.Body
		name, err := peek.LastName()
		if err != nil {
			return unix.ENOENT
		}
		depth := 0
		if r.Node != fuse.RootID {
			depth = int(r.Node & (1<<depthBits - 1))
		}
		for _, t := range e.trees {
			switch next := t.virtualID(depth + 1); {
			case t.virtualID(depth) != r.Node || depth >= len(t.virtualPath) || t.virtualPath[depth] != name:
			case depth+1 < len(t.virtualPath):
				return e.replyVirtual(next)
			default:
				return e.replyTop(t)
			}
		}
		if !e.replay.isReplayer(r) {
			return unix.ENOENT
		}
	}
	if r.Node == fuse.RootID && e.replay.isReplayer(r) {
		return e.replay.simulateInRoot(r)
	}
	return unix.EPERM
}

func (e *export) replyTop(t *tree) error {
	if t.top == nil {
		return unix.ESTALE
	}
	st, err := t.top.stat()
	if err != nil {
		return err
	}
	t.top.introduced = e.watcher.now()
	t.top.observe(&st)
	return reply(e, t.top.entry(nil, &st))
}
