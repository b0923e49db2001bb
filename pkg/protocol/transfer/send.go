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
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	bufferSize = 64 << 10
	// namesAtOnce bounds the memory that a huge folder takes.
	namesAtOnce = 256
)

// Sender writes files to a stream. It opens only regular files and folders, so
// neither a FIFO nor a device can hold it up.
type Sender struct {
	out *bufio.Writer
	// torn says that a file's bytes are missing, so no message can follow.
	torn bool
}

// NewSender returns a sender, whose last call is [Sender.End].
func NewSender(stream io.Writer) *Sender {
	return &Sender{out: bufio.NewWriterSize(stream, bufferSize)}
}

// End tells the receiver that no more follows, and of the failure if there was
// one. It returns that, or its own. The caller then closes the stream.
func (s *Sender) End(failure error) error {
	var err error
	if !s.torn {
		err = protocol.Write(s.out, protocol.Change{End: protocol.Answer(failure)})
	}
	if err == nil {
		err = s.out.Flush()
	}
	return cmp.Or(failure, err)
}

// File sends a file under the name path, and of a folder nothing that it holds.
// The file was opened with O_PATH.
func (s *Sender) File(file *os.File, path string) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return s.send(file, info, path)
}

func (s *Sender) send(file *os.File, info fs.FileInfo, path string) error {
	change := protocol.Change{Path: []byte(path), Mode: info.Mode(), ModTime: info.ModTime()}
	if info.Mode().Type() == fs.ModeSymlink {
		target, err := readLink(file)
		if err != nil {
			return err
		}
		change.Target = []byte(target)
	}
	if !info.Mode().IsRegular() {
		return protocol.Write(s.out, change)
	}
	content, err := reopen(file)
	if err != nil {
		return err
	}
	defer content.Close()
	change.Size = info.Size()
	if err := protocol.Write(s.out, change); err != nil {
		return err
	}
	_, err = io.CopyN(s.out, content, change.Size)
	if s.torn = err != nil; errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was read", shown(file.Name()))
	}
	return err
}

// tree sends a file and all below it.
func (s *Sender) tree(file *os.File, path string) error {
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case len(path) >= unix.PathMax:
		return fmt.Errorf("%s: %w", shown(path), unix.ENAMETOOLONG)
	case isKernels(file):
		if info.IsDir() {
			err, path = s.send(file, info, path), filepath.Join(path, "*")
		}
		return errors.Join(err, protocol.Write(s.out, protocol.Change{Path: []byte(path), Mode: fs.ModeIrregular}))
	}
	if err := s.send(file, info, path); err != nil || !info.IsDir() {
		return err
	}
	return EachName(file, func(name string) error {
		child, err := Beneath(file).Open(name)
		if errors.Is(err, fs.ErrNotExist) {
			return nil // It was removed a moment ago.
		} else if err != nil {
			return err
		}
		defer child.Close()
		return s.tree(child, filepath.Join(path, name))
	})
}

// isKernels tells whether a file is one that the kernel makes up, as in /proc.
// Reading such a file may never end, or may change something.
func isKernels(file *os.File) bool {
	var disk unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &disk) != nil || disk.Blocks > 0 {
		return false
	}
	// These too may have no size, but hold what was written to them.
	switch disk.Type {
	case unix.TMPFS_MAGIC, unix.RAMFS_MAGIC, unix.FUSE_SUPER_MAGIC, unix.OVERLAYFS_SUPER_MAGIC, unix.V9FS_MAGIC:
		return false
	}
	return true
}

// EachName visits the names in a folder that was opened with O_PATH, in order
// unless they are many.
func EachName(folder *os.File, visit func(name string) error) error {
	list, err := Beneath(folder).open(".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer list.Close()
	for {
		names, err := list.Readdirnames(namesAtOnce)
		if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		slices.Sort(names)
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}

// reopen opens the very file that was looked at, whatever has its name by now.
func reopen(file *os.File) (*os.File, error) {
	fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(int(file.Fd())), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown(file.Name()), err)
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

func readLink(link *os.File) (string, error) {
	target := make([]byte, unix.PathMax)
	size, err := unix.Readlinkat(int(link.Fd()), "", target)
	return string(target[:max(size, 0)]), err
}
