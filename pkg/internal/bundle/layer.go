package bundle

import (
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ownRoots end the paths at which containerd and BuildKit mount a snapshot. Each is
// in a bundle of theirs. A directory that a user names as the root keeps its own path.
var ownRoots = []string{
	"io.containerd.runtime.v2.task/*/*/rootfs",
	"buildkit/executor/*/rootfs",
	"buildkit/runc-*/executor/*/rootfs",
}

// IsEngineLayer tells whether the root of the bundle in dir is a writable layer that
// an engine has made for this container alone.
//
// The kind of mount does not say. With some drivers a layer is a plain directory, and
// an overlay may be one that a user shares between containers, or the host's own root.
// So it goes by where the engines keep their containers, and says no to all else.
func (h Host) IsEngineLayer(dir, root string) bool {
	root = filepath.Clean(root)
	if source, err := h.Inspect(root); err != nil || source.Flags&unix.ST_RDONLY != 0 {
		return false
	}
	if filepath.Dir(root) == dir {
		for _, pattern := range ownRoots {
			if endsLike(root, pattern) {
				return true
			}
		}
	}
	// Docker and Podman name a directory of their store, which also has one for the container.
	for store := filepath.Dir(root); store != "/"; store = filepath.Dir(store) {
		if h.has(unix.S_IFREG, store, "containers", filepath.Base(dir), "config.v2.json") ||
			endsLike(dir, "*-containers/*/userdata") && h.has(unix.S_IFDIR, store+"-containers", filepath.Base(filepath.Dir(dir))) {
			return true
		}
	}
	return false
}

func (h Host) has(kind uint32, path ...string) bool {
	source, err := h.Inspect(filepath.Join(path...))
	return err == nil && source.Type == kind
}

// endsLike matches a pattern against as many of the path's last names as it has.
func endsLike(path, pattern string) bool {
	names := strings.Split(path, "/")
	tail := names[max(0, len(names)-1-strings.Count(pattern, "/")):]
	matches, _ := filepath.Match(pattern, strings.Join(tail, "/")) // The patterns are well formed.
	return matches
}
