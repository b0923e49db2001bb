package run

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// makeScratch makes an empty folder of the user's in dir, and returns its name.
func makeScratch(dir string, user *unix.Ucred) (string, error) {
	name := rand.Text()
	path := filepath.Join(dir, name)
	if err := os.Mkdir(path, 0o700); err != nil {
		return "", fmt.Errorf("make the scratch directory: %w", errors.Unwrap(err))
	}
	// The container's root may have put a symlink there by now.
	return name, os.Lchown(path, int(user.Uid), int(user.Gid))
}

// removeScratch removes a run's folder. os.RemoveAll takes a descriptor for each
// level of a tree, and the program has chosen how many there are. So this moves
// each folder that it finds to the top, and empties it there.
func removeScratch(dir, name string) error {
	top, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(top)
	for pending := []string{name}; len(pending) > 0; {
		name, pending = pending[len(pending)-1], pending[:len(pending)-1]
		moved, err := flatten(top, name)
		if err == nil {
			err = unix.Unlinkat(top, name, unix.AT_REMOVEDIR)
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
		pending = append(pending, moved...)
	}
	return nil
}

// flatten empties a folder in top, and returns the new names of its folders.
func flatten(top int, name string) (moved []string, err error) {
	const batch = 1024
	fd, err := unix.Openat(top, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	folder := os.NewFile(uintptr(fd), name)
	defer folder.Close()
	for {
		entries, err := folder.Readdirnames(batch)
		if errors.Is(err, io.EOF) {
			return moved, nil
		}
		for _, entry := range entries {
			if errors.Is(unix.Unlinkat(fd, entry, 0), unix.EISDIR) && unix.Unlinkat(fd, entry, unix.AT_REMOVEDIR) != nil {
				moved = append(moved, rand.Text())
				err = errors.Join(err, unix.Renameat(fd, entry, top, moved[len(moved)-1]))
			}
		}
		if err != nil {
			return nil, err
		}
	}
}
