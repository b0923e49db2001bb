package overlay

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"github.com/csbx/csbx/pkg/protocol"
)

// differ reports the differences of a container's overlays.
type differ struct {
	add func(protocol.Difference) error
	// held are the folders on the way to mount points. Making those has touched
	// them, so each is reported only along with a difference below it.
	held map[string]protocol.DifferenceKind
}

// Diff goes through the overlay on the root of a container's first process, and those
// on the mounts below it.
func Diff(initPID int, add func(protocol.Difference) error) error {
	mounts, err := mountsOf(initPID)
	if err != nil {
		return err
	}
	if layersAt(mounts, "/") == nil {
		return errors.New("the container's first process has left its root")
	}
	d := differ{add: add, held: map[string]protocol.DifferenceKind{}}
	for _, m := range mounts {
		for path := m.Mountpoint; len(path) > 1; path = filepath.Dir(path) {
			d.held[path] = protocol.Changed
		}
	}
	for _, m := range mounts {
		if m.FSType != "overlay" {
			continue
		}
		if l := layersAt(mounts, m.Mountpoint); l != nil {
			err := l.Walk(func(name string, now *os.File) error {
				return d.compare(filepath.Join(m.Mountpoint, name), l.lower, name, now)
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (d differ) compare(path string, lower part, name string, now *os.File) error {
	before, err := lower.open(name)
	if err != nil {
		return err
	}
	defer before.Close()
	kind := protocol.Changed
	switch {
	case now == nil && before == nil:
		return nil
	case now == nil:
		kind = protocol.Deleted
	case before == nil:
		kind = protocol.Added
	}
	if d.held[path] != "" && (kind == protocol.Added || haveSameRights(before, now)) {
		d.held[path] = kind
		return nil
	}
	d.held[path] = kind
	for ; len(path) > 1; path = filepath.Dir(path) {
		if kind, ok := d.held[path]; ok {
			delete(d.held, path)
			if err := d.add(protocol.Difference{Kind: kind, Path: []byte(path)}); err != nil {
				return err
			}
		}
	}
	return nil
}

func haveSameRights(a, b *os.File) bool {
	first, firstErr := a.Stat()
	second, secondErr := b.Stat()
	if firstErr != nil || secondErr != nil {
		return false
	}
	one, other := first.Sys().(*syscall.Stat_t), second.Sys().(*syscall.Stat_t)
	return one.Mode == other.Mode && one.Uid == other.Uid && one.Gid == other.Gid
}
