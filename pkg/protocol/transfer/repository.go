package transfer

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A version control system runs programs that its metadata names, such as hooks, when
// its user next looks at the repository, and shows no change to that metadata in a diff.
var (
	// metadataNames make a working tree of the directory that holds one. The .git of a
	// linked worktree or a submodule is a file.
	metadataNames = []string{
		".git", ".hg", ".svn", ".bzr", ".jj", ".sl", ".pijul", ".repo", "_darcs", "_MTN", ".fslckout", "_FOSSIL_", "CVS", "CVSROOT",
	}
	// storeNames, with all of one list, make metadata of the directory itself, whatever its
	// name: a bare Git repository, that of a linked worktree, and one of Subversion's.
	storeNames = [][]string{{"HEAD", "objects", "refs"}, {"HEAD", "commondir"}, {"format", "db", "hooks"}}
)

// Standing is what a directory was to version control before a copy began.
type Standing int

const (
	// Outside is no part of a repository that was there, so one may be made in it.
	Outside Standing = iota
	// Working is in a working tree. New metadata there would take that repository's place.
	Working
	// Metadata is left alone.
	Metadata
)

// inode identifies a file under any spelling of its name. A file system may ignore
// case, or know .git as GIT~1.
type inode struct {
	major, minor uint32
	number       uint64
}

// inodeAt returns the zero inode for a name that is not there, or dir's own for none.
func inodeAt(dir int, name string) (inode, error) {
	var st unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH|unix.AT_NO_AUTOMOUNT, unix.STATX_INO, &st)
	if errors.Is(err, unix.ENOENT) {
		err = nil
	}
	return inode{st.Dev_major, st.Dev_minor, st.Ino}, err
}

// directory is what a look at one has found.
type directory struct {
	standing Standing
	// metadata is what it held under the metadataNames.
	metadata []inode
}

// survey looks at a directory that was there, and that lies in one of this standing.
func survey(dir int, standing Standing) (directory, error) {
	found := directory{standing: standing}
	for _, name := range metadataNames {
		if file, err := inodeAt(dir, name); err != nil {
			return found, err
		} else if file != (inode{}) {
			found.standing, found.metadata = max(standing, Working), append(found.metadata, file)
		}
	}
	isStore, err := wouldBeStore(dir, "")
	if isStore {
		found.standing = Metadata
	}
	return found, err
}

// wouldBeStore tells whether dir is metadata, or would be with a file of this name.
func wouldBeStore(dir int, added string) (_ bool, err error) {
	lacks := func(name string) bool {
		if strings.EqualFold(name, added) {
			return false
		}
		file, failure := inodeAt(dir, name)
		err = errors.Join(err, failure)
		return file == inode{}
	}
	return slices.ContainsFunc(storeNames, func(names []string) bool { return !slices.ContainsFunc(names, lacks) }), err
}

// StandingOf returns that of a directory, which depends on all above it.
func StandingOf(dir *os.File) (Standing, error) {
	standing, err := standingOf(int(dir.Fd()))
	if err != nil {
		return standing, fmt.Errorf("look for a repository at and above it: %w", err)
	}
	return standing, nil
}

func standingOf(dir int) (Standing, error) {
	parent, err := unix.Openat(dir, "..", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return Outside, err
	}
	defer unix.Close(parent)
	self, selfErr := inodeAt(dir, "")
	above, aboveErr := inodeAt(parent, "")
	standing, err := Outside, errors.Join(selfErr, aboveErr)
	if err == nil && self != above {
		standing, err = standingOf(parent)
	}
	outer, outerErr := survey(parent, standing)
	if slices.Contains(outer.metadata, self) {
		standing = Metadata
	}
	own, ownErr := survey(dir, standing)
	return own.standing, errors.Join(err, outerErr, ownErr)
}

// repositories keeps a copy out of the metadata of those that were there. It has each
// directory as it was before the first write to it.
type repositories map[inode]directory

// made notes a directory that the copy has made.
func (r repositories) made(dir int) error {
	self, err := inodeAt(dir, "")
	r[self] = directory{}
	return err
}

// spared returns the start of a path below top that must not be written, or "".
func (r repositories) spared(top int, standing Standing, path string) (string, error) {
	dir, names := top, strings.Split(path, "/")
	for i, name := range names {
		known, err := r.look(dir, standing)
		isSpared := known.standing == Metadata
		if err == nil && known.standing == Working {
			isSpared, err = known.isMetadata(dir, name)
		}
		next := -1
		if err == nil && !isSpared && i+1 < len(names) {
			// Without it the write fails too, and says why.
			next, _ = unix.Openat(dir, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		}
		if dir != top {
			unix.Close(dir)
		}
		switch {
		case known.standing == Metadata && i > 0:
			return strings.Join(names[:i], "/"), err
		case isSpared:
			return strings.Join(names[:i+1], "/"), err
		case next < 0:
			return "", err
		}
		dir, standing = next, known.standing
	}
	return "", nil
}

func (r repositories) look(dir int, standing Standing) (directory, error) {
	self, err := inodeAt(dir, "")
	known, seen := r[self]
	if err == nil && !seen {
		known, err = survey(dir, standing)
		r[self] = known
	}
	return known, err
}

// isMetadata tells whether a name in a working tree is that of metadata, or would make some.
func (d directory) isMetadata(dir int, name string) (bool, error) {
	// In lower case, the names of CVS are everyday ones.
	if slices.ContainsFunc(metadataNames, func(known string) bool {
		return name == known || strings.EqualFold(known, name) && !strings.HasPrefix(known, "CVS")
	}) {
		return true, nil
	}
	if file, err := inodeAt(dir, name); err != nil || file != (inode{}) {
		return slices.Contains(d.metadata, file), err
	}
	return wouldBeStore(dir, name)
}
