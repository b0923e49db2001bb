package passthrough

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// isSystem reports whether p lies where a root has its programs, libraries and
// headers. A compiler misses hundreds of names there for each source file, so the
// guest may remember that, and the links, until the host changes the directory.
func (p place) isSystem() bool {
	if p.dir.tops > 0 && p.dir.tree.key.root && p.dir.tree.top == p.dir {
		return slices.Contains([]string{"usr", "bin", "sbin", "lib", "lib32", "lib64"}, p.name)
	}
	return p.dir.system && p.name != "src"
}

// systemBit returns what marks the id of a new node at p, if the relay may answer its
// opens. A compiler opens a hundred such files for each source file.
func (p place) systemBit(kind uint16) uint64 {
	if e := p.dir.export; kind == unix.S_IFREG && p.dir.system && p.dir.reliable() && e.seesOpens() && e.revision > saved.FirstRevision {
		return fileshare.SystemNode
	}
	return 0
}

// isTrusted reports whether the guest may use the node without asking.
func (n *node) isTrusted() bool { return n.system || n.id&fileshare.SystemNode != 0 }

// distrustSystem has every open ask the server from now on.
func (e *export) distrustSystem() {
	if !e.systemChanged && e.root && e.revision > saved.FirstRevision {
		e.systemChanged = true
		e.notices = fileshare.Frame{Kind: fileshare.KindSystemChanged, Export: e.id}.Append(e.notices)
	}
}

// endSystem follows the host's change of a name in the directory.
func (n *node) endSystem() {
	if !n.system || n.export.overlaid() {
		return
	}
	n.system = false
	n.export.distrustSystem()
	for name, child := range n.entries {
		if child == nil || child.kind == unix.S_IFLNK {
			place{n, name}.expire()
		}
		if child != nil && child.kind == unix.S_IFLNK {
			child.system = false
		}
	}
}
