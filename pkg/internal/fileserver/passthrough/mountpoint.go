package passthrough

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Location names a file by its file system, and its path from that one's root.
// It is the same through every mount.
type Location struct {
	Major, Minor int
	Path         string
}

// Locate returns the location of a path that lies on a mount.
func Locate(on *mountinfo.Info, file string) Location {
	return Location{on.Major, on.Minor, path.Join(on.Root, strings.TrimPrefix(file, on.Mountpoint))}
}

// hostMounts knows the host's mount points. The kernel protects only those of
// the caller's own namespace: removing any other detaches what is mounted on it.
type hostMounts struct {
	mu sync.Mutex
	fd int // an open mountinfo file, or -1
	// byName has the mount points by their last component. Nil asks for a reading.
	byName map[string][]Location
}

// FollowMounts takes over an open mountinfo file, and keeps the guest from
// removing the mount points that it lists, now or later.
func (s *Server) FollowMounts(fd int) {
	m := &s.mounts
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fd >= 0 {
		closeFD(m.fd)
	}
	m.fd, m.byName = fd, nil
}

// named returns the mount points whose last component is name.
func (m *hostMounts) named(name string) ([]Location, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fd < 0 {
		return nil, nil
	}
	changed, err := unix.Ppoll([]unix.PollFd{{Fd: int32(m.fd), Events: unix.POLLPRI}}, &unix.Timespec{}, nil)
	// Renaming a folder above a mount point raises no event, so a match is read anew.
	if changed != 0 || err != nil || m.byName == nil || m.byName[name] != nil {
		if m.byName, err = readMountPoints(m.fd); err != nil {
			return nil, fmt.Errorf("read the host's mounts: %w", err)
		}
	}
	return m.byName[name], nil
}

func readMountPoints(fd int) (map[string][]Location, error) {
	if _, err := unix.Seek(fd, 0, io.SeekStart); err != nil {
		return nil, err
	}
	// As an os.File it would join Go's poller, which would take its events.
	var text bytes.Buffer
	for n := -1; n != 0; {
		text.Grow(os.Getpagesize())
		space := text.AvailableBuffer()
		var err error
		if n, err = unix.Read(fd, space[:cap(space)]); err != nil {
			return nil, err
		}
		text.Write(space[:n])
	}
	mounts, err := mountinfo.GetMountsFromReader(&text, nil)
	if err != nil {
		return nil, err
	}
	byID, byName := map[int]*mountinfo.Info{}, map[string][]Location{}
	for _, mount := range mounts {
		byID[mount.ID] = mount
	}
	for _, mount := range mounts {
		if parent := byID[mount.Parent]; parent != nil {
			point := Locate(parent, mount.Mountpoint)
			byName[path.Base(point.Path)] = append(byName[path.Base(point.Path)], point)
		}
	}
	return byName, nil
}

// checkNotMounted fails with EBUSY if something is mounted on p: a cover in the
// export's own tree, or a mount of the host's that the tree leaves out.
func (p place) checkNotMounted() error {
	e := p.dir.export
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return err
	}
	if st, err := statAt(dir, p.name); err == nil && e.identify(&st).cover {
		return unix.EBUSY
	}
	points, err := e.server.mounts.named(p.name)
	if len(points) == 0 {
		return err
	}
	// The path of a file in a detached mount starts at that mount's top.
	fromTop, err := os.Readlink(e.pathOf(dir))
	if err != nil {
		return err
	}
	st, err := statAt(dir, "")
	if err != nil || e.mounts[st.Mnt_id] == nil {
		return unix.EBUSY
	}
	here := e.mounts[st.Mnt_id].Origin
	if here.Path = path.Join(here.Path, fromTop, p.name); slices.Contains(points, here) {
		return unix.EBUSY
	}
	return nil
}
