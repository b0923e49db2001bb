package mirror

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// errCovered is what any use of a cover gives.
const errCovered = unix.ENOTCONN

// covers are FUSE file systems whose connection is closed before its first message. An empty
// directory would not do, since copying that out succeeds.
type covers struct {
	// dev is the host's /dev, which the stand-in's namespace does not have.
	dev *os.File
	// first has the cover of a directory and that of a file. Further ones are copies.
	first map[bool]int
}

func newCovers() (*covers, error) {
	dev, err := os.Open("/dev")
	return &covers{dev, map[bool]int{}}, err
}

func (c *covers) close() {
	c.dev.Close()
	for _, cover := range c.first {
		unix.Close(cover)
	}
}

func (c *covers) put(point int, isDir bool) error {
	if first, ok := c.first[isDir]; ok {
		cover, err := unix.OpenTree(first, "", clone|unix.AT_EMPTY_PATH)
		if err != nil {
			return os.NewSyscallError("open_tree", err)
		}
		defer unix.Close(cover)
		return move(cover, point)
	}
	cover, err := c.create(isDir)
	if err != nil {
		return fmt.Errorf("make a FUSE mount: %w", err)
	}
	c.first[isDir] = cover
	return move(cover, point)
}

func (c *covers) create(isDir bool) (int, error) {
	connection, err := unix.Openat(int(c.dev.Fd()), "fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
	}
	defer unix.Close(connection)
	if isDir {
		return fuse.Mount(connection, unix.S_IFDIR, unix.MOUNT_ATTR_RDONLY)
	}
	return fuse.Mount(connection, unix.S_IFREG, unix.MOUNT_ATTR_RDONLY)
}
