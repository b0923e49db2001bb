// Package transfer carries files between host and guest, in either direction, as
// a [protocol.Change] for each. Neither end follows a link below the path that
// it was given, since a workload may be changing those folders.
package transfer

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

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
	errNoFolder = errors.New("its directory is missing, or is a link or a mount")
	errBadName  = errors.New("that is not a name in the directory")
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
	// SpareRepositories, if set, leaves the metadata of the repositories that are there
	// alone. It is the standing of the folder, whose parents a decoder may not see.
	SpareRepositories *Standing
}

// Receiver writes files to a folder. It trusts nothing that the sender says: it
// follows no link and enters no mount, and it replaces a file instead of writing
// to it, since that may have another name elsewhere.
type Receiver struct {
	dir   *os.File
	rules Rules
	// name comes before each path in a message.
	name string
	used int64
	// descriptors is [Stream.Descriptors].
	descriptors *os.File
	// filling are the new folders on the way to the last file, outermost first.
	filling           []newFolder
	repositories      repositories
	special, metadata nameList
}

// LeftOut names the files that were not made, in two lists that may be empty.
type LeftOut struct {
	// Special files and links are those that the rules' fidelity does not make.
	Special string
	// Metadata is that of repositories.
	Metadata string
}

// nameList holds the first few names, and counts the others.
type nameList struct {
	first []string
	last  string
	more  int
}

// add takes a run of one name for one.
func (l *nameList) add(name string) {
	switch {
	case name == l.last:
	case len(l.first) < maxNamed:
		l.first = append(l.first, name)
	default:
		l.more++
	}
	l.last = name
}

func (l *nameList) String() string {
	list := strings.Join(l.first, ", ")
	if l.more > 0 {
		return fmt.Sprintf("%s and %d more", list, l.more)
	}
	return list
}

// newFolder gets its mode last, since that may forbid writing.
type newFolder struct {
	fd     int
	path   string
	change protocol.Change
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
	return &Receiver{dir: dir, rules: rules, repositories: repositories{}}
}

// Close releases the folder.
func (r *Receiver) Close() { r.dir.Close() }

// Receive writes the changes of a stream, up to the first failure.
func (r *Receiver) Receive(stream io.Reader) (err error) {
	defer func() { err = cmp.Or(err, r.leaveFolders("")) }()
	in := bufio.NewReaderSize(stream, bufferSize)
	for {
		change, err := next(in)
		if err != nil || change.End != nil {
			return err
		}
		path := string(change.Path)
		if !filepath.IsLocal(path) || path != filepath.Clean(path) || path == "." || len(path) >= unix.PathMax {
			return fmt.Errorf("%s: %w", shown(path), errBadName)
		}
		spared, err := r.spare(path, change, in)
		if err == nil && !spared {
			err = r.write(path, change, Stream{Reader: in})
		}
		if err != nil {
			return err
		}
	}
}

// spare drops a change to a repository's metadata, if the rules say so.
func (r *Receiver) spare(path string, change protocol.Change, in io.Reader) (bool, error) {
	if r.rules.SpareRepositories == nil {
		return false, nil
	}
	metadata, err := r.repositories.spared(int(r.dir.Fd()), *r.rules.SpareRepositories, path)
	if err == nil && metadata != "" {
		r.metadata.add(r.shown(metadata))
		if err = r.charge(change.Size); err == nil && change.Mode.IsRegular() {
			err = copyContent(io.Discard, in, change.Size)
		}
	}
	if err != nil {
		return false, fmt.Errorf("%s: %w", r.shown(path), err)
	}
	return metadata != "", nil
}

// receiveTree writes the first change of a stream under name, and has the decoder
// write the others below that.
func (r *Receiver) receiveTree(name string, top protocol.Change, from Decoder) (leftOut string, err error) {
	defer func() { err = cmp.Or(err, r.leaveFolders("")) }()
	if err := r.write(name, top, from); err != nil {
		return "", err
	}
	var folder *os.File
	if top.Mode.Type() == fs.ModeDir {
		fd, err := r.openFolder(name)
		if err != nil {
			return "", fmt.Errorf("%s is a link or a mount: %w", shown(name), err)
		}
		folder = os.NewFile(uintptr(fd), name)
		defer folder.Close()
	}
	rest, err := from.Rest(folder, Job{Name: name, Rules: r.rules, Used: r.used})
	return cmp.Or(rest.Special, r.LeftOut().Special), err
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

// LeftOut says which files were not made.
func (r *Receiver) LeftOut() LeftOut { return LeftOut{r.special.String(), r.metadata.String()} }

func shown(name string) string { return `"` + protocol.Printable(name, maxShownName) + `"` }

func (r *Receiver) shown(path string) string { return shown(filepath.Join(r.name, path)) }

func (r *Receiver) write(path string, change protocol.Change, from Decoder) (err error) {
	if err := r.leaveFolders(path); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", r.shown(path), err)
		}
	}()
	if err := r.charge(change.Size); err != nil {
		return err
	}
	parent, err := r.openFolder(filepath.Dir(path))
	if err != nil {
		return fmt.Errorf("%w: %w", errNoFolder, err)
	}
	defer unix.Close(parent)

	name := filepath.Base(path)
	switch target, kept := r.linkTarget(path, string(change.Target)); {
	case change.Mode.Type() == fs.ModeDir:
		return r.makeFolder(parent, path, change)
	case change.Mode.IsRegular():
		return r.writeFile(parent, name, change, from)
	case change.Mode.Type() == fs.ModeSymlink && kept:
		return r.writeLink(parent, name, target, change, from)
	}
	r.special.add(r.shown(path))
	return nil
}

// openFolder opens a clean, local path. It does without openat2, whose flags and
// mode a seccomp filter cannot see.
func (r *Receiver) openFolder(path string) (int, error) {
	top := int(r.dir.Fd())
	fd := top
	for name := range strings.SplitSeq(path, "/") {
		next, err := unix.Openat(fd, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if fd != top {
			unix.Close(fd)
		}
		if err != nil {
			return -1, err
		}
		fd = next
	}
	if r.rules.Fidelity != Trusting && path != "." {
		if err := checkSameMount(top, fd); err != nil {
			unix.Close(fd)
			return -1, err
		}
	}
	return fd, nil
}

func checkSameMount(a, b int) error {
	var first, second unix.Statx_t
	err := errors.Join(
		unix.Statx(a, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &first),
		unix.Statx(b, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &second))
	if err == nil && first.Mnt_id != second.Mnt_id {
		return unix.EXDEV
	}
	return err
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

func (r *Receiver) setMode(fd int, mode fs.FileMode) error {
	if r.rules.Fidelity == Inert {
		return nil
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
		return fmt.Errorf("make the directory: %w", cmp.Or(mkdirErr, err))
	}
	if mkdirErr == nil {
		err = unix.Fchown(folder, r.rules.UID, r.rules.GID)
	}
	if mkdirErr == nil && err == nil && r.rules.SpareRepositories != nil {
		err = r.repositories.made(folder)
	}
	if mkdirErr != nil || err != nil || r.rules.Fidelity == Inert {
		unix.Close(folder)
		return err
	}
	r.filling = append(r.filling, newFolder{folder, path, change})
	return nil
}

// leaveFolders finishes the new folders that do not hold path, and so are complete.
func (r *Receiver) leaveFolders(path string) (err error) {
	for last := len(r.filling) - 1; last >= 0 && !strings.HasPrefix(path, r.filling[last].path+"/"); last-- {
		folder := r.filling[last]
		r.filling = r.filling[:last]
		_ = setTime(folder.fd, ".", folder.change.ModTime, 0) // If this fails, someone else has changed the folder since.
		if failure := r.setMode(folder.fd, folder.change.Mode); failure != nil && err == nil {
			err = fmt.Errorf("%s: %w", r.shown(folder.path), failure)
		}
		unix.Close(folder.fd)
	}
	return err
}
