package template

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Held is a directory with a shared lock, which keeps csbx from removing it. A
// user still can.
type Held struct{ dir *os.File }

func hold(path string) (Held, error) {
	dir, err := lockFile(path, unix.O_DIRECTORY, unix.LOCK_SH)
	return Held{dir}, err
}

// HoldNew makes a directory in parent, whose name starts with prefix and is never
// used again.
func HoldNew(parent, prefix string) (Held, error) {
	for {
		path, err := os.MkdirTemp(parent, prefix)
		if err != nil {
			return Held{}, err
		}
		// Until it is held, a sweep takes it for what a dead process has left.
		if held, err := hold(path); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EWOULDBLOCK) {
			return held, err
		}
	}
}

// Name is the path that the directory had when it was opened.
func (h Held) Name() string { return h.dir.Name() }

// Path is valid in this process, and never leads to a later directory of that name.
func (h Held) Path() string { return fmt.Sprint("/proc/self/fd/", h.dir.Fd()) }

// Close drops the lock. The zero Held has none.
func (h Held) Close() { h.dir.Close() }

// RemoveUnheld removes a directory, unless it is held.
func RemoveUnheld(path string) error { return removeUnheldIf(path, func(string) bool { return true }) }

// removeUnheldIf asks unwanted at a time when nobody can take hold of the directory.
func removeUnheldIf(path string, unwanted func(path string) bool) error {
	dir, err := lockFile(path, unix.O_DIRECTORY, unix.LOCK_EX)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	if !unwanted(path) {
		return nil
	}
	return os.RemoveAll(path)
}

// lockFile opens and locks a file, or fails with EWOULDBLOCK.
func lockFile(path string, flags, how int) (*os.File, error) {
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err = unix.Flock(int(file.Fd()), how|unix.LOCK_NB); err == nil {
		err = unix.Fstat(int(file.Fd()), &stat)
	}
	if err == nil && stat.Nlink == 0 {
		err = unix.EWOULDBLOCK // It was removed meanwhile, and guards nothing.
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}
