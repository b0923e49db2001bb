package passthrough

import "golang.org/x/sys/unix"

// A public export has only what the host's other users may read: the guest's kernel cannot be left
// to check that, and its root would pass any check. The rest is hidden rather than
// refused, so that tools can walk the tree and an overlay can have such names of its own.

// IsPublic reports whether others may read a file, or search a directory.
func IsPublic(mode uint16) bool {
	if mode&unix.S_IFMT == unix.S_IFDIR {
		return mode&unix.S_IXOTH != 0
	}
	return mode&unix.S_IROTH != 0
}

// checkPublic fails if the export is public and others now lack that permission on the node.
func (n *node) checkPublic(permission uint16) error {
	if !n.export.key.public {
		return nil
	}
	st, err := n.stat()
	if err == nil && st.Mode&permission == 0 {
		return unix.EACCES
	}
	return err
}
