package adhoc

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// blockSize is the least that a file counts for, which bounds their number.
	blockSize = 4096
	// keptModes leave out setuid, setgid and the right of others to write.
	keptModes = 0o755
	// maxNamed bounds the files that are named as left out.
	maxNamed     = 8
	maxShownName = 256
)

var errCutShort = errors.New("the sandbox ended before it had sent all")

// Keeper writes a guest's files to a folder of the host. It trusts nothing that
// the guest says: it follows no link and enters no mount, and it replaces a
// file instead of writing to it, since that may have another name elsewhere.
type Keeper struct {
	dir         *os.File
	owner       specs.User
	limit, used int64
	// leftOut counts the files that cannot be kept, and named holds the first.
	leftOut int
	named   []string
}

// NewKeeper makes the folder if it is missing. All that is made will belong to
// owner, and take at most limit bytes.
func NewKeeper(path string, owner specs.User, limit int64) (*Keeper, error) {
	if err := makeFolders(filepath.Clean(path), owner); err != nil {
		return nil, err
	}
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return &Keeper{dir: dir, owner: owner, limit: limit}, nil
}

func makeFolders(path string, owner specs.User) error {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return nil // Opening it tells whether it will do.
	}
	if err := makeFolders(filepath.Dir(path), owner); err != nil {
		return err
	}
	if err := os.Mkdir(path, keptModes); errors.Is(err, fs.ErrExist) {
		return nil // Another run was first.
	} else if err != nil {
		return err
	}
	return os.Lchown(path, int(owner.UID), int(owner.GID))
}

// Close releases the folder.
func (k *Keeper) Close() { k.dir.Close() }

// Receive writes the changes of a [protocol.StreamKeep], up to the first failure.
func (k *Keeper) Receive(stream io.Reader) error {
	in := bufio.NewReader(stream)
	for {
		change, err := protocol.Read[protocol.Change](in)
		switch {
		case errors.Is(err, io.EOF):
			return errCutShort
		case err != nil:
			return err
		case change.End != nil && change.End.Message != "":
			return errors.New(protocol.Printable(change.End.Message, protocol.MaxWarningLength))
		case change.End != nil:
			return nil
		}
		if err := k.write(change, in); err != nil {
			return fmt.Errorf("%s: %w", shown(change.Path), err)
		}
	}
}

// LeftOut says which files could not be kept, or nothing.
func (k *Keeper) LeftOut() string {
	list := strings.Join(k.named, ", ")
	if more := k.leftOut - len(k.named); more > 0 {
		return fmt.Sprintf("%s and %d more", list, more)
	}
	return list
}

func shown(name []byte) string { return `"` + protocol.Printable(string(name), maxShownName) + `"` }

func (k *Keeper) write(change protocol.Change, content io.Reader) error {
	path := string(change.Path)
	if !filepath.IsLocal(path) || path != filepath.Clean(path) || path == "." {
		return errors.New("that is not a name in the folder")
	}
	if err := k.charge(change.Size); err != nil {
		return err
	}
	parent, err := unix.Openat2(int(k.dir.Fd()), filepath.Dir(path), &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err != nil {
		return fmt.Errorf("its folder is missing, or is a link or a mount: %w", err)
	}
	defer unix.Close(parent)

	// Once clean, a target climbs only at its start, and so only through real folders.
	name, target := filepath.Base(path), filepath.Clean(string(change.Target))
	switch kind := change.Mode.Type(); {
	case kind == fs.ModeDir:
		return k.makeFolder(parent, name, change.Mode)
	case kind.IsRegular():
		return k.replace(parent, name, change, func(draft string) error { return writeFile(parent, draft, change, content) })
	case kind == fs.ModeSymlink && !filepath.IsAbs(target) && filepath.IsLocal(filepath.Join(filepath.Dir(path), target)):
		return k.replace(parent, name, change, func(draft string) error { return unix.Symlinkat(target, parent, draft) })
	}
	if k.leftOut++; k.leftOut <= maxNamed {
		k.named = append(k.named, shown(change.Path))
	}
	return nil
}

func (k *Keeper) charge(size int64) error {
	if size < 0 {
		return errors.New("its size is negative")
	}
	blocks := 1 + (size-1)/blockSize
	if blocks > (k.limit-k.used)/blockSize {
		return fmt.Errorf("the files are over the limit of %d bytes, which is the profile's disk.size", k.limit)
	}
	k.used += blocks * blockSize
	return nil
}

// makeFolder leaves one that is there as it is.
func (k *Keeper) makeFolder(parent int, name string, mode fs.FileMode) error {
	var found unix.Stat_t
	switch err := unix.Mkdirat(parent, name, uint32(mode&keptModes|0o700)); {
	case err == nil:
		return k.own(parent, name)
	case errors.Is(err, unix.EEXIST) && unix.Fstatat(parent, name, &found, unix.AT_SYMLINK_NOFOLLOW) == nil && found.Mode&unix.S_IFMT == unix.S_IFDIR:
		return nil
	default:
		return fmt.Errorf("make the folder: %w", err)
	}
}

func (k *Keeper) own(parent int, name string) error {
	return unix.Fchownat(parent, name, int(k.owner.UID), int(k.owner.GID), unix.AT_SYMLINK_NOFOLLOW)
}

// replace gives a file its name only once it is whole.
func (k *Keeper) replace(parent int, name string, change protocol.Change, create func(draft string) error) error {
	draft := ".csbx-" + rand.Text()
	modified := unix.Timespec{Sec: change.ModTime.Unix(), Nsec: int64(change.ModTime.Nanosecond())}
	err := create(draft)
	if err == nil {
		err = errors.Join(k.own(parent, draft), unix.UtimesNanoAt(parent, draft, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW))
	}
	if err == nil {
		err = unix.Renameat(parent, draft, parent, name)
	}
	if err != nil {
		_ = unix.Unlinkat(parent, draft, 0) // It may never have been made.
	}
	return err
}

func writeFile(parent int, name string, change protocol.Change, content io.Reader) error {
	fd, err := unix.Openat(parent, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, uint32(change.Mode&keptModes))
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "the copy")
	if _, err = io.CopyN(file, content, change.Size); errors.Is(err, io.EOF) {
		err = errCutShort
	}
	return errors.Join(err, file.Close())
}
