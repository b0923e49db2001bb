package share

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Overlay notes that the overlay at path lies on a mounted export, and must
// forget its names when the export does. The result undoes that.
func (r *Relay) Overlay(id fileshare.ExportID, path string) (undo func()) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	m := r.mounts[id]
	m.overlays = append(m.overlays, path)
	return func() {
		r.mountsMu.Lock()
		defer r.mountsMu.Unlock()
		m.overlays = slices.DeleteFunc(m.overlays, func(other string) bool { return other == path })
	}
}

// prune drops an export's unused names and inodes. An overlay holds on to the
// names below it, and takes up missing ones again until those are gone too, so
// it goes both first and last.
func (r *Relay) prune(id fileshare.ExportID) {
	var paths []string
	r.mountsMu.Lock()
	if m := r.mounts[id]; m != nil {
		paths = slices.Concat(m.overlays, []string{control.MountPoint(id)}, m.overlays)
	}
	r.mountsMu.Unlock()
	for _, path := range paths {
		// It is a side effect of reconfiguring, which fails for what was just unmounted.
		if fd, err := unix.Fspick(unix.AT_FDCWD, path, unix.FSPICK_CLOEXEC); err == nil {
			_ = unix.FsconfigReconfigure(fd)
			_ = unix.Close(fd)
		}
	}
}
