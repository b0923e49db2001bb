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
)

// maxLinks is the kernel's bound on a chain of links.
const maxLinks = 40

// Root is where paths start, and how far they may lead. The zero value takes
// them as any program does.
type Root struct {
	dir     *os.File
	resolve uint64
}

// Inside takes paths as would a process whose root is dir, but for the links in
// /proc that lead elsewhere.
func Inside(dir *os.File) Root { return Root{dir, unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS} }

// Beneath takes paths that stay below dir, and follows no link.
func Beneath(dir *os.File) Root { return Root{dir, unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS} }

// Open opens a file with O_PATH. If that is a link, it opens the link.
func (r Root) Open(path string) (*os.File, error) { return r.open(path, unix.O_PATH|unix.O_NOFOLLOW) }

func (r Root) open(path string, flags uint64) (*os.File, error) {
	const tries = 32 // A rename anywhere makes the kernel doubt a "..".
	dir := unix.AT_FDCWD
	if r.dir != nil {
		dir = int(r.dir.Fd())
	}
	for try := 1; ; try++ {
		fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: r.resolve})
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		if try == tries || !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return nil, fmt.Errorf("%s: %w", shown(path), err)
		}
	}
}

// Send sends the file at path and all below it, for [Root.Receive]. If that is a
// link, it sends the link, or with follow what it leads to.
func (r Root) Send(stream io.Writer, path string, follow bool) error {
	s := NewSender(stream)
	flags := uint64(unix.O_PATH)
	if !follow {
		flags |= unix.O_NOFOLLOW
	}
	top, err := r.open(path, flags)
	if err != nil {
		return s.End(err)
	}
	defer top.Close()
	info, err := top.Stat()
	switch {
	case err != nil:
	case info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0:
		err = fmt.Errorf("%s is a device, a FIFO or a socket, which cannot be copied", shown(path))
	case isKernels(top):
		err = fmt.Errorf("%s is made up by the kernel, and cannot be copied; read it with a program", shown(path))
	default:
		err = s.tree(top, ".")
	}
	return s.End(err)
}

// NameOf returns the name that a copy of path gets in a folder. That is "." for
// a path that stands for what a folder holds.
func NameOf(path string) string {
	if name := filepath.Base(path); name != "/" && name != ".." {
		return name
	}
	return "."
}

// Receive puts what [Root.Send] sent at dest, or under name if dest is a folder.
// The sender has no say in either. It returns what was left out.
func (r Root) Receive(stream io.Reader, dest, name string, rules Rules) (leftOut string, err error) {
	return r.ReceiveFrom(Stream{Reader: bufio.NewReaderSize(stream, bufferSize)}, dest, name, rules)
}

// ReceiveFrom is [Root.Receive] with the reading left to a decoder, which is never
// given a folder that holds more than the destination.
func (r Root) ReceiveFrom(from Decoder, dest, name string, rules Rules) (leftOut string, err error) {
	top, err := from.First()
	if err != nil {
		return "", err
	}
	isFolder := top.Mode.Type() == fs.ModeDir
	if string(top.Path) != "." || name == "." && !isFolder {
		return "", fmt.Errorf("the sender began with %s, which was not asked for", shown(string(top.Path)))
	}
	dest, found, err := r.find(dest)
	if err != nil {
		return "", err
	}
	folder, name, err := place(dest, found, name, isFolder)
	if err != nil {
		return "", err
	}
	dir, err := r.open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return "", err
	}
	receiver := NewReceiver(dir, rules)
	defer receiver.Close()
	// What the host sends is received by the agent, which outlives any copy.
	if rules.Fidelity != Trusting {
		if receiver.descriptors, err = os.Open("/proc/self/fd"); err != nil {
			return "", err
		}
		defer receiver.descriptors.Close()
	}
	return receiver.receiveTree(name, top, from)
}

// missing is the type of a destination that is not there.
const missing = fs.ModeType

// find returns a destination and its type. It follows a link only inside a root:
// on the host, that may be one that a guest left with an earlier copy.
func (r Root) find(dest string) (string, fs.FileMode, error) {
	for range maxLinks {
		file, err := r.Open(dest)
		if errors.Is(err, fs.ErrNotExist) {
			return dest, missing, nil
		} else if err != nil {
			return "", 0, err
		}
		info, err := file.Stat()
		target, linkErr := readLink(file)
		file.Close()
		switch folder, _ := filepath.Split(dest); {
		case err != nil:
			return "", 0, err
		case linkErr != nil || r.dir == nil:
			return dest, info.Mode().Type(), nil
		case filepath.IsAbs(target):
			dest = target
		default:
			dest = folder + target // Join would take a ".." for the end of the link before it.
		}
	}
	return "", 0, fmt.Errorf("%s: %w", shown(dest), unix.ELOOP)
}

// place returns the folder and the name of a copy, by the rules of `docker cp`.
func place(dest string, found fs.FileMode, name string, isFolder bool) (folder, as string, err error) {
	folder, as = filepath.Split(strings.TrimRight(dest, "/"))
	switch {
	case found == fs.ModeDir:
		return dest, name, nil
	case found == fs.ModeSymlink:
		err = errors.New("is a link, which is not followed; remove it, name its target, or add a slash if that is a folder")
	case found != missing && !found.IsRegular():
		err = errors.New("is a device, a FIFO or a socket; name a file or a folder")
	case found != missing && isFolder:
		err = errors.New("is a file, and a folder cannot be copied onto it")
	case as == "." || as == ".." || as == "" || !isFolder && strings.HasSuffix(dest, "/"):
		err = errors.New("is not a folder that exists; make it first")
	default:
		return cmp.Or(folder, "."), as, nil
	}
	return "", "", fmt.Errorf("%s %w", shown(dest), err)
}
