package passthrough

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/listing"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// isReserved reports whether p is where the guest mounts csbx's own files. In an engine's layer,
// a real mount point would show in each diff and commit, so the guest gets a virtual one.
func (p place) isReserved() bool {
	return p.dir.tops > 0 && p.name == path.Base(protocol.ConfinementDir) &&
		slices.ContainsFunc(p.dir.export.trees, func(t *tree) bool { return t.Layer && t.top == p.dir })
}

// CountLayer charges a layer for what earlier starts have left in it. It takes over the
// descriptor of the overlay's upper directory.
func (s *Server) CountLayer(id fileshare.ExportID, upper int) error {
	s.mu.Lock()
	t := s.trees[id]
	s.mu.Unlock()
	defer closeFD(upper)
	if t == nil || t.export.layer == nil {
		return errors.New("it is not a layer")
	}
	e := t.export
	e.mu.Lock()
	defer e.mu.Unlock()
	e.counted = true
	c := census{tree: t, upper: -1, merged: -1, seen: map[uint64]bool{}}
	defer func() {
		closeFD(c.upper)
		closeFD(c.merged)
	}()
	if err := c.walk(upper); err != nil {
		return fmt.Errorf("measure what it holds: %w", err)
	}
	return nil
}

// census goes through an overlay's upper directory. A file is listed under the number
// that it has in the overlay, so the census keeps to the same place in both.
type census struct {
	*tree
	upper, merged int
	// seen has the files with several links.
	seen map[uint64]bool
}

// walk holds one pair of descriptors, however deep the guest has made the tree.
func (c *census) walk(upper int) error {
	if err := c.move(upper, c.fd, "."); err != nil {
		return err
	}
	if _, err := c.count("."); err != nil {
		return err
	}
	below, err := c.countEntries()
	// Each level has the directories that are still to be entered.
	for levels := [][]string{below}; err == nil && len(levels[0])+len(levels) > 1; {
		if last := len(levels) - 1; len(levels[last]) == 0 {
			levels, err = levels[:last], c.move(c.upper, c.merged, "..")
		} else if err = c.move(c.upper, c.merged, levels[last][0]); err == nil {
			levels[last] = levels[last][1:]
			below, err = c.countEntries()
			levels = append(levels, below)
		}
	}
	return err
}

func (c *census) move(upper, merged int, name string) error {
	upper, upperErr := unix.Openat(upper, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	merged, mergedErr := openPath(merged, name)
	closeFD(c.upper)
	closeFD(c.merged)
	c.upper, c.merged = upper, merged
	return errors.Join(upperErr, mergedErr)
}

// countEntries returns the directories among them.
func (c *census) countEntries() (directories []string, err error) {
	cursors := &c.export.cursors
	defer cursors.Drop(c.upper)
	cursor, err := cursors.At(c.upper, 0)
	for err == nil {
		var entry listing.Entry
		if entry, err = cursor.Peek(); err != nil {
			break
		}
		if cursor.Take(entry); entry.Name == "." || entry.Name == ".." {
			continue
		}
		var enter bool
		if enter, err = c.count(entry.Name); enter {
			directories = append(directories, entry.Name)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return directories, err
}

// count reports whether the name is a directory to enter.
func (c *census) count(name string) (enter bool, err error) {
	st, err := statAt(c.upper, name)
	if errors.Is(err, unix.ENOENT) || st.Mode&unix.S_IFMT == unix.S_IFCHR || c.seen[st.Ino] {
		return false, nil // A whiteout takes only its name.
	} else if err != nil {
		return false, err
	}
	usage, account := budget.UsageOf(&st), c.export.layer
	isDir := st.Mode&unix.S_IFMT == unix.S_IFDIR
	if !isDir && st.Nlink > 1 {
		c.seen[st.Ino] = true
	}
	shown, err := statAt(c.merged, name)
	if err != nil || shown.Mnt_id != c.mount {
		account.Charge(usage.Bytes()) // A mount covers it.
		return false, nil
	}
	if isDir || st.Mode&unix.S_IFMT == unix.S_IFREG {
		usage.Other += c.xattrCosts(name)
	}
	account.Add(numberOf(&shown).billed(), usage)
	return isDir, nil
}

func (c *census) xattrCosts(name string) (cost int64) {
	fd, err := openPath(c.merged, name)
	if err != nil {
		return 0
	}
	defer closeFD(fd)
	file := c.export.pathOf(fd)
	size, err := unix.Listxattr(file, nil)
	if err != nil || size == 0 {
		return 0
	}
	names := make([]byte, size)
	size, _ = unix.Listxattr(file, names)
	for name := range strings.SplitSeq(string(names[:max(size, 0)]), "\x00") {
		if sharedXattr(name) {
			cost += xattrCost(file, name)
		}
	}
	return cost
}
