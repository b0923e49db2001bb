package report

import (
	"crypto/rand"
	"crypto/sha256"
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

const extension = ".jsonl"

// Create starts the journal of a container, in place of any older one. The
// container counts as live for as long as some process has the file open.
func Create(dir, id, profile string) (_ *os.File, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("create the report of %s: %w", id, err)
		}
	}()
	path, err := journalPath(dir, id)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := prune(dir, pruneAbove, keepNewest); err != nil {
		return nil, err
	}
	// The journal gets its name once it is locked and has its header, so that
	// no reader takes it for a lost one.
	draft := filepath.Join(dir, "."+rand.Text()+extension)
	f, err := os.OpenFile(draft, os.O_RDWR|os.O_APPEND|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	err = errors.Join(unix.Flock(int(f.Fd()), unix.LOCK_EX), reserve(f, blockSize))
	if err == nil {
		_, err = f.Write(encode(entry{Header: &header{
			Version: formatVersion, ID: id, Profile: profile, Created: time.Now().UTC(), Data: filepath.Dir(dir),
		}}))
	}
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close(), os.Remove(draft))
	}
	return f, nil
}

// SetStateRoot notes in a new journal where its container's state is. An engine
// has a root of its own, which a reader of the report need not know.
func SetStateRoot(journal *os.File, root string) error {
	_, err := journal.Write(encode(entry{Root: root}))
	return err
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

// Discard removes the journal of a container that never came to be.
func Discard(dir, id string) error {
	path, err := journalPath(dir, id)
	if err != nil {
		return err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("discard the report of %s: %w", id, err)
	}
	return nil
}

func journalPath(dir, id string) (string, error) {
	if id == "" || strings.ContainsAny(id, "/\x00") {
		return "", fmt.Errorf("%q is not a container id", id)
	}
	if len(id+extension) > unix.NAME_MAX {
		id = fmt.Sprintf("%x", sha256.Sum256([]byte(id)))
	}
	return filepath.Join(dir, id+extension), nil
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
