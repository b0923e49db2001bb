package passthrough

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/mountpoint"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Tree describes the detached mount that serves a source.
type Tree struct {
	// Origin is where its top lies in its file system.
	Origin mountpoint.Location
	// MountPoints lead from the top to what is covered.
	MountPoints []string
	// Layer marks a writable root with a budget, which is an engine's layer.
	Layer bool
}

// treeKey is equal for sources that one detached mount can serve.
type treeKey struct {
	exportKey
	source                              string
	top                                 identity
	recursive, readOnly, root, noSetuid bool
}

// tree is a detached mount of one source. Trees may overlap. Each node then takes
// its descriptor from a writable one that holds it, if there is any, so a file is
// read-only on the host unless some mount of the sandbox may write it.
type tree struct {
	Tree
	id     fileshare.ExportID
	key    treeKey
	export *export
	// fd also keeps the covers in place.
	fd    int
	mount uint64
	fs    filesystem
	// path is where its first claimant has it.
	path string
	// virtualPath leads from the root of the guest's mount to the top.
	virtualPath []string

	// The server's lock guards these two. The claims are in order of arrival.
	claims []claim
	sealed bool
	// payer is the first claimant's account, if there is a budget.
	payer atomic.Pointer[budget.Account]

	// The worker's lock guards the rest. top is nil unless the export is mounted.
	readOnly, withdrawn bool
	top                 *node
}

// claim is one of an owner's mounts of a tree.
type claim struct{ owner, path, name string }

func newTree(spec Export, layout Tree, fd int) (*tree, error) {
	if spec.Public && !spec.ReadOnly {
		return nil, errors.New("a public export must be read-only")
	}
	var fs unix.Statfs_t
	st, err := statAt(fd, "")
	if err == nil {
		err = unix.Fstatfs(fd, &fs)
	}
	if err != nil {
		return nil, fmt.Errorf("inspect its mount: %w", err)
	}
	key := treeKey{source: spec.Source, top: numberOf(&st), recursive: spec.Recursive, readOnly: spec.ReadOnly, root: spec.Root, noSetuid: spec.NoSetuid}
	key.exportKey = exportKey{dev: key.top.dev, overlaid: spec.Overlaid, public: spec.Public}
	if spec.Budget != nil {
		key.budgeted, key.budget = true, *spec.Budget
	}
	return &tree{
		Tree: layout, key: key, fd: fd, mount: st.Mnt_id, fs: filesystemOf(&fs), path: spec.Path,
		readOnly: spec.ReadOnly || fs.Flags&unix.ST_RDONLY != 0,
	}, nil
}

// below returns the way from dir down to file, which are clean paths.
func below(dir, file string) (rest string, ok bool) {
	rest, ok = strings.CutPrefix(file+"/", strings.TrimSuffix(dir, "/")+"/")
	return strings.TrimSuffix(rest, "/"), ok
}

func nested(a, b string) bool {
	_, down := below(a, b)
	_, up := below(b, a)
	return down || up
}

// hidesFrom reports whether t covers a name that other shows. One directory cannot
// have both.
func (t *tree) hidesFrom(other *tree) bool {
	return other.key.top.kind == unix.S_IFDIR && slices.ContainsFunc(t.MountPoints, func(point string) bool {
		name, inside := below(other.Origin.Path, path.Join(t.Origin.Path, point))
		return inside && name != "" && !slices.ContainsFunc(other.MountPoints, func(covered string) bool {
			_, hidden := below(covered, name)
			return hidden
		})
	})
}

// attach makes a tree reachable for the guest, unless it is.
func (e *export) attach(t *tree) error {
	if t.withdrawn || slices.Contains(e.trees, t) {
		return nil
	}
	e.trees, e.exports[e.id] = append(e.trees, t), e
	if !e.mounted {
		return nil
	}
	return e.findTop(t, 0)
}

// findTop gives a tree its top. That is the node with the given id, or with zero
// the one that the file has, or else a new one.
func (e *export) findTop(t *tree, id uint64) error {
	fd, err := unix.FcntlInt(uintptr(t.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	st, err := statAt(fd, "")
	if err != nil {
		closeFD(fd)
		return err
	}
	e.mounts[t.mount] = t
	n := e.nodes[id]
	if id == 0 {
		n = e.inodes[e.identify(&st)]
	}
	switch {
	case n != nil:
	case id != 0:
		n = e.newNode(id, t, &st)
	case t.id == e.id:
		n = e.newNode(firstTopID, t, &st)
	default:
		e.lastID++
		n = e.newNode(e.lastID, t, &st)
	}
	t.top = n
	n.tops++
	if n.file == nil || t.betterThan(n.tree) {
		n.adopt(fd, pathOnly)
		n.setTree(t)
	} else {
		closeFD(fd)
		n.file.reconsider()
	}
	for _, link := range n.links {
		n.follow(link)
	}
	if n.watchID == 0 {
		n.watch()
	}
	return nil
}

func (t *tree) betterThan(other *tree) bool { return other.withdrawn || other.readOnly && !t.readOnly }

// follow moves the node to the tree of a directory that holds it, unless its own
// is better. The host renames and links only within one mount.
func (n *node) follow(p place) {
	t := p.dir.tree
	if t == n.tree || t.withdrawn || !n.tree.withdrawn && n.tree.betterThan(t) {
		return
	}
	if n.file == nil || !n.file.pinned() {
		n.file.close()
	} else if fd, err := n.openAt(p); err == nil {
		n.adopt(fd, pathOnly)
	} else {
		return
	}
	n.setTree(t)
}

func (n *node) setTree(t *tree) {
	n.tree = t
	for name, child := range n.entries {
		if child != nil {
			child.follow(place{n, name})
		}
	}
}

// chooseTrees moves the nodes of a tree that was sealed or withdrawn to better ones.
func (e *export) chooseTrees() {
	for _, t := range e.trees {
		if t.top == nil || !t.betterThan(t.top.tree) {
			continue
		}
		if fd, err := unix.FcntlInt(uintptr(t.fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			t.top.adopt(fd, pathOnly)
			t.top.setTree(t)
		}
	}
	for _, n := range e.nodes {
		for _, link := range n.links {
			if link.dir.tree.betterThan(n.tree) {
				n.follow(link)
			}
		}
		e.trimCache(0)
	}
}

// withdraw closes trees, and takes from the guest all that only they led to.
func (e *export) withdraw(trees []*tree) {
	for _, t := range trees {
		if t.withdrawn = true; t.top != nil {
			t.top.tops--
			t.top.file.reconsider()
		}
		closeFD(t.fd)
		e.used.descriptors.add(-1)
	}
	e.trees = slices.DeleteFunc(e.trees, func(t *tree) bool { return t.withdrawn })
	e.chooseTrees()
	for _, h := range e.handles {
		// An open file that has lost its name may be that of a container which stays.
		n := h.node
		if n.tree.withdrawn && (len(n.links) > 0 || !slices.ContainsFunc(e.trees, n.tree.overlaps)) {
			e.closeHandle(h)
		}
	}
	for _, n := range e.nodes {
		if n.tree.withdrawn && n.handles == 0 && n.tops == 0 {
			n.destroy()
		}
	}
}

func (t *tree) overlaps(other *tree) bool {
	return t.key.top == other.key.top || nested(t.key.source, other.key.source)
}
