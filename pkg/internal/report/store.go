package report

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A folder that has reached pruneAbove journals is cut back to the newest
// keepNewest, so that most creates need not look at any.
const (
	keepNewest = 1000
	pruneAbove = 1200
)

// Create starts the journal of a container, as a draft that no reader sees until
// [Publish]. The container counts as live for as long as some process has the file
// open. The caller holds the id in its root.
func Create(key Key, profile string) (_ *os.File, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("create the report of %s: %w", key.ID, err)
		}
	}()
	paths, err := key.paths()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(key.Dir, 0o700); err != nil {
		return nil, err
	}
	if err := errors.Join(prune(key.Dir, pruneAbove, keepNewest), remove(paths.draft)); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(paths.draft, os.O_RDWR|os.O_APPEND|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	err = errors.Join(unix.Flock(int(f.Fd()), unix.LOCK_EX), reserve(f, blockSize))
	if err == nil {
		first := header{Version: formatVersion, ID: key.ID, Profile: profile, Created: time.Now().UTC(), Data: filepath.Dir(key.Dir)}
		_, err = f.Write(append(encode(entry{Header: &first}), encode(entry{Root: canonical(key.Root)})...))
	}
	if err != nil {
		return nil, errors.Join(err, f.Close(), os.Remove(paths.draft))
	}
	return f, nil
}

// Publish puts a draft in the place of the journal that the key had.
func Publish(key Key) error {
	if err := publish(key); err != nil {
		return fmt.Errorf("store the report of %s: %w", key.ID, err)
	}
	return nil
}

func publish(key Key) error {
	paths, err := key.paths()
	if err != nil {
		return err
	}
	if _, err := os.Lstat(paths.qualified); err == nil {
		return os.Rename(paths.draft, paths.qualified)
	}
	// Unlike a rename, this cannot replace what another root has just put there.
	if os.Link(paths.draft, paths.plain) == nil {
		return os.Remove(paths.draft)
	}
	switch root, err := rootAt(paths.plain); {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case root == canonical(key.Root):
		return os.Rename(paths.draft, paths.plain)
	}
	return os.Rename(paths.draft, paths.qualified)
}

// reserve sets disk space aside for a journal to grow to a size. It fails only
// for want of space: a file system that cannot do it just keeps no room.
func reserve(journal *os.File, size int64) error {
	err := unix.Fallocate(int(journal.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size)
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return &os.PathError{Op: "reserve room in", Path: journal.Name(), Err: err}
	}
	return nil
}

// DiscardDraft removes the journal of a container that never came to be.
func DiscardDraft(key Key) error {
	paths, err := key.paths()
	if err != nil {
		return err
	}
	return remove(paths.draft)
}

// Discard removes the reports of an id, under all roots.
func Discard(dir, id string) error {
	found, err := Key{Dir: dir, ID: id}.published()
	for _, path := range found {
		err = errors.Join(err, remove(path))
	}
	if err != nil {
		return fmt.Errorf("discard the report of %s: %w", id, err)
	}
	return nil
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return err
	}
	return nil
}

// isLive reports whether the journal's writer still holds it.
func isLive(journal *os.File) bool {
	return unix.Flock(int(journal.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

// prune removes all but the newest keep journals, and none that is live, once
// there are more than limit. Other creates may be pruning too.
func prune(dir string, limit, keep int) error {
	entries, err := os.ReadDir(dir)
	if err != nil || len(entries) <= limit {
		return err
	}
	var journals []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasSuffix(entry.Name(), extension) {
			journals = append(journals, info)
		}
	}
	slices.SortFunc(journals, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, info := range journals[min(keep, len(journals)):] {
		if err := removeIfEnded(filepath.Join(dir, info.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func removeIfEnded(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	if !isLive(f) {
		err = os.Remove(path)
	}
	return errors.Join(err, f.Close())
}
