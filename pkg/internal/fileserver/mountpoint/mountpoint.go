// Package mountpoint knows where the host has mounts. The kernel protects only the mount
// points of the caller's own namespace: removing any other detaches what is mounted on it.
package mountpoint

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path"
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

// Table has the mount points of a namespace. The zero value has none.
type Table struct {
	mu sync.Mutex
	// fd is an open mountinfo file, if following.
	fd        int
	following bool
	// byName has the mount points by their last component. Nil asks for a reading.
	byName map[string][]Location
}

// Follow takes over an open mountinfo file, in place of any other.
func (m *Table) Follow(fd int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.following {
		_ = unix.Close(m.fd)
	}
	m.fd, m.following, m.byName = fd, true, nil
}

// Named returns the mount points whose last component is name.
func (m *Table) Named(name string) ([]Location, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.following {
		return nil, nil
	}
	changed, err := unix.Ppoll([]unix.PollFd{{Fd: int32(m.fd), Events: unix.POLLPRI}}, &unix.Timespec{}, nil)
	// Renaming a directory above a mount point raises no event, so a match is read anew.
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
