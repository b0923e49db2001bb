package passthrough

import (
	"errors"

	"golang.org/x/sys/unix"
)

const (
	setID        = unix.S_ISUID | unix.S_ISGID
	capabilities = "security.capability"
)

// forbidSetuid follows a claim on t, and needs the server's lock. All that is written to
// a layer which a mount overlaps could be moved into the mount, so it counts as one too.
func (s *Server) forbidSetuid(t *tree) {
	if t.key.noSetuid {
		t.export.noSetuid.Store(true)
	}
	for _, other := range s.trees {
		if (t.key.noSetuid || other.key.noSetuid) && t.sharesFiles(other) {
			t.export.noSetuid.Store(true)
			other.export.noSetuid.Store(true)
		}
	}
}

// sharesFiles is overlaps, by whatever mounts of the host's the two were reached.
func (t *tree) sharesFiles(other *tree) bool {
	a, b := t.Origin, other.Origin
	return t.key.top == other.key.top || a.Path != "" && b.Path != "" && a.Major == b.Major && a.Minor == b.Minor && nested(a.Path, b.Path)
}

// allowedMode is for a file of that kind. On a directory the bits give nobody's rights to a program.
func (e *export) allowedMode(kind uint16, mode uint32) uint32 {
	if kind != unix.S_IFDIR && e.noSetuid.Load() {
		mode &^= setID
	}
	return mode & 0o7777
}

// disarm takes a file's privileges before the guest changes who may run it, what it
// holds or where it lies. The host's kernel does that only for some changes.
func (n *node) disarm() error {
	if n.kind != unix.S_IFREG || !n.export.noSetuid.Load() {
		return nil
	}
	st, err := n.stat()
	if err != nil {
		return err
	}
	path := n.export.pathOf(n.file.fd)
	_, noCapabilities := unix.Getxattr(path, capabilities, nil)
	if st.Mode&setID == 0 && noCapabilities != nil {
		return nil
	}
	if err = unix.Chmod(path, uint32(st.Mode)&0o7777&^setID); err == nil && noCapabilities == nil {
		err = unix.Removexattr(path, capabilities)
	}
	n.export.readEvents(&ownChange{node: n})
	n.invalidate(false)
	return err
}

// disarmContent precedes a change of the file's data. The kernel would leave a setgid
// bit that the file's group may not run, though others may.
func (n *node) disarmContent() error {
	if n.mode&unix.S_ISGID == 0 {
		return nil
	}
	return n.disarm()
}

// disarmMoved precedes a rename to another directory of a layer that a mount overlaps. The
// caller of rename copies a directory instead, as it does for most on overlayfs. n may be nil.
func (n *node) disarmMoved() error {
	switch {
	case n == nil || n.export.layer == nil || !n.export.noSetuid.Load():
		return nil
	case n.kind == unix.S_IFDIR:
		return unix.EXDEV
	}
	return n.disarm()
}

// guardsRenames reports whether a rename must know what it moves.
func (n *node) guardsRenames() bool { return n.payer() != nil || n.export.noSetuid.Load() }

// known returns the node at p, which a hostile guest need not have looked up, or nil
// if there is none. The caller must collect it.
func (p place) known() (*node, error) {
	if n := p.keep(); n != nil || !p.dir.guardsRenames() {
		return n, nil
	}
	n, _, err := p.dir.export.find(p)
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	return n, err
}
