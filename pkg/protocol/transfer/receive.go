// Package transfer carries files between host and guest, in either direction, as
// a [protocol.Change] for each. Neither end follows a link below the path that
// it was given, since a workload may be changing those folders.
package transfer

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
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// blockSize is the least that a file counts for, which bounds their number.
	blockSize = 4096
	// maxNamed bounds the files that are named as left out.
	maxNamed     = 8
	maxShownName = 256
)

var (
	errCutShort = errors.New("the sender ended before it had sent all, as when a file shrinks or the sandbox stops")
	errBadName  = errors.New("that is not a name in the folder")
)

// Fidelity says how much of what a sender asks for is made.
type Fidelity int

const (
	// Inert leaves out links that lead out of the folder, setuid, setgid, the
	// right of others to write, and what the umask takes.
	Inert Fidelity = iota
	// Faithful keeps all links, permissions and times, but not setuid or setgid.
	Faithful
	// Trusting keeps those too, and enters mounts. It is for what the host sends.
	Trusting
)

// Rules are what a [Receiver] goes by.
type Rules struct {
	Fidelity Fidelity
	// UID and GID own all that is made.
	UID, GID int
	// Limit is the most bytes that may be made, and LimitOrigin says who set it.
	// With no limit, it is half of the room on the disk, unless the sender is trusted.
	Limit       int64
	LimitOrigin string
}

// Receiver writes files to a folder. It trusts nothing that the sender says: it
// follows no link and enters no mount, and it replaces a file instead of writing
// to it, since that may have another name elsewhere.
type Receiver struct {
	dir   *os.File
	rules Rules
	// top is the name in dir at which the sender's paths start.
	top  string
	used int64
	// filling are the new folders on the way to the last file, outermost first.
	filling []datedFolder
	// leftOut counts the files that cannot be made, and named holds the first.
	leftOut int
	named   []string
}

type datedFolder struct {
	path     string
	modified time.Time
}

// NewReceiver returns a receiver for the folder, which it takes over.
func NewReceiver(dir *os.File, rules Rules) *Receiver {
	if rules.Limit == 0 {
		var disk unix.Statfs_t
		rules.Limit = 1<<63 - 1
		if rules.Fidelity != Trusting && unix.Fstatfs(int(dir.Fd()), &disk) == nil && disk.Blocks > 0 {
			rules.Limit = int64(disk.Bavail/2) * disk.Bsize
		}
	}
	return &Receiver{dir: dir, rules: rules, top: "."}
}

// Close releases the folder.
func (r *Receiver) Close() { r.dir.Close() }

// Receive writes the changes of a stream, up to the first failure.
func (r *Receiver) Receive(stream io.Reader) error {
	in := bufio.NewReader(stream)
	for {
		change, err := next(in)
		if err != nil {
			return err
		}
		if change.End != nil {
			r.leaveFolders("")
			return nil
		}
		path := string(change.Path)
		if !filepath.IsLocal(path) || path != filepath.Clean(path) || path == "." {
			return fmt.Errorf("%s: %w", shown(path), errBadName)
		}
		if err := r.write(filepath.Join(r.top, path), change, in); err != nil {
			return err
		}
	}
}

// next returns the sender's failure as an error.
func next(in io.Reader) (protocol.Change, error) {
	change, err := protocol.Read[protocol.Change](in)
	if errors.Is(err, io.EOF) {
		err = errCutShort
	} else if err == nil && change.End != nil {
		err = change.End.Failure()
	}
	return change, err
}

// LeftOut says which files could not be made, or nothing.
func (r *Receiver) LeftOut() string {
	list := strings.Join(r.named, ", ")
	if more := r.leftOut - len(r.named); more > 0 {
		return fmt.Sprintf("%s and %d more", list, more)
	}
	return list
}

func shown(name string) string { return `"` + protocol.Printable(name, maxShownName) + `"` }

func (r *Receiver) write(path string, change protocol.Change, content io.Reader) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", shown(path), err)
		}
	}()
	if err := r.charge(change.Size); err != nil {
		return err
	}
	r.leaveFolders(path)
	parent, err := r.openParent(path)
	if err != nil {
		return fmt.Errorf("its folder is missing, or is a link or a mount: %w", err)
	}
	defer unix.Close(parent)

	name := filepath.Base(path)
	switch target, kept := r.linkTarget(path, string(change.Target)); {
	case change.Mode.Type() == fs.ModeDir:
		return r.makeFolder(parent, path, change)
	case change.Mode.IsRegular():
		return replace(parent, name, change, func(draft string) error { return r.writeFile(parent, draft, change, content) })
	case change.Mode.Type() == fs.ModeSymlink && kept:
		return replace(parent, name, change, func(draft string) error { return r.makeLink(parent, draft, target) })
	}
	if r.leftOut++; r.leftOut <= maxNamed {
		r.named = append(r.named, shown(path))
	}
	return nil
}

func (r *Receiver) openParent(path string) (int, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	if r.rules.Fidelity != Trusting {
		how.Resolve |= unix.RESOLVE_NO_XDEV
	}
	return unix.Openat2(int(r.dir.Fd()), filepath.Dir(path), &how)
}

func (r *Receiver) linkTarget(path, target string) (_ string, kept bool) {
	if r.rules.Fidelity != Inert {
		return target, true
	}
	// Once clean, a target climbs only at its start, and so only through real folders.
	target = filepath.Clean(target)
	return target, !filepath.IsAbs(target) && filepath.IsLocal(filepath.Join(filepath.Dir(path), target))
}

func (r *Receiver) charge(size int64) error {
	if size < 0 {
		return errors.New("its size is negative")
	}
	blocks := 1 + (size-1)/blockSize
	if blocks > (r.rules.Limit-r.used)/blockSize {
		return fmt.Errorf("the files are over the limit of %d bytes, which is %s", r.rules.Limit, r.rules.LimitOrigin)
	}
	r.used += blocks * blockSize
	return nil
}

// firstMode is the one that a file is made with.
func firstMode(mode fs.FileMode) uint32 { return uint32(mode & 0o755) }

// settle gives a new file its owner, and then its mode, which that may reduce.
func (r *Receiver) settle(fd int, mode fs.FileMode) error {
	if err := unix.Fchown(fd, r.rules.UID, r.rules.GID); err != nil || r.rules.Fidelity == Inert {
		return err
	}
	bits := uint32(mode.Perm())
	for flag, bit := range specialBits {
		if mode&flag != 0 && (flag == fs.ModeSticky || r.rules.Fidelity == Trusting) {
			bits |= bit
		}
	}
	return unix.Fchmod(fd, bits)
}

var specialBits = map[fs.FileMode]uint32{fs.ModeSetuid: unix.S_ISUID, fs.ModeSetgid: unix.S_ISGID, fs.ModeSticky: unix.S_ISVTX}

// makeFolder leaves one that is there as it is.
func (r *Receiver) makeFolder(parent int, path string, change protocol.Change) error {
	name := filepath.Base(path)
	mkdirErr := unix.Mkdirat(parent, name, firstMode(change.Mode)|0o700)
	folder, err := unix.Openat(parent, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		if mkdirErr != nil {
			err = mkdirErr
		}
		return fmt.Errorf("make the folder: %w", err)
	}
	defer unix.Close(folder)
	if mkdirErr != nil {
		return nil
	}
	if r.rules.Fidelity != Inert {
		r.filling = append(r.filling, datedFolder{path, change.ModTime})
	}
	return r.settle(folder, change.Mode)
}

// leaveFolders dates the new folders that do not hold path, and so are complete.
func (r *Receiver) leaveFolders(path string) {
	for last := len(r.filling) - 1; last >= 0 && !strings.HasPrefix(path, r.filling[last].path+"/"); last-- {
		folder := r.filling[last]
		r.filling = r.filling[:last]
		// If this fails, someone else has changed the folder since.
		if parent, err := r.openParent(folder.path); err == nil {
			_ = setTime(parent, filepath.Base(folder.path), folder.modified)
			unix.Close(parent)
		}
	}
}

func setTime(parent int, name string, modified time.Time) error {
	stamp := unix.Timespec{Sec: modified.Unix(), Nsec: int64(modified.Nanosecond())}
	return unix.UtimesNanoAt(parent, name, []unix.Timespec{stamp, stamp}, unix.AT_SYMLINK_NOFOLLOW)
}

// replace gives a file its name only once it is whole.
func replace(parent int, name string, change protocol.Change, create func(draft string) error) error {
	draft := ".csbx-" + rand.Text()
	err := create(draft)
	if err == nil {
		err = setTime(parent, draft, change.ModTime)
	}
	if err == nil {
		err = unix.Renameat(parent, draft, parent, name)
	}
	if err != nil {
		_ = unix.Unlinkat(parent, draft, 0) // It may never have been made.
	}
	return err
}

func (r *Receiver) makeLink(parent int, name, target string) error {
	if err := unix.Symlinkat(target, parent, name); err != nil {
		return err
	}
	return unix.Fchownat(parent, name, r.rules.UID, r.rules.GID, unix.AT_SYMLINK_NOFOLLOW)
}

func (r *Receiver) writeFile(parent int, name string, change protocol.Change, content io.Reader) error {
	fd, err := unix.Openat(parent, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, firstMode(change.Mode))
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "the copy")
	if _, err = io.CopyN(file, content, change.Size); errors.Is(err, io.EOF) {
		err = errCutShort
	} else if err == nil {
		err = r.settle(fd, change.Mode)
	}
	return errors.Join(err, file.Close())
}
