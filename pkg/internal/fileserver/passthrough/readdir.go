package passthrough

import (
	"errors"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

func (e *export) readdir(r *request, in fuse.IOIn) error {
	dir := r.node
	fd, err := dir.descriptor(reading)
	if err != nil {
		return err
	}
	if dir.shareData(); dir.checkPublic(unix.S_IROTH) != nil {
		return nil
	}
	c, err := e.cursors.At(fd, in.Offset)
	if err != nil {
		return err
	}

	const fixed = int(unsafe.Sizeof(fuse.EntryOut{}) + unsafe.Sizeof(fuse.Dirent{}))
	for start := len(e.out); ; {
		host, err := c.Peek()
		if err != nil {
			// References that were handed out must reach the guest.
			if errors.Is(err, io.EOF) || len(e.out) > start {
				return nil
			}
			return err
		}
		padding := -len(host.Name) & 7
		if len(e.out)-start+fixed+len(host.Name)+padding > int(in.Size) {
			return nil
		}
		c.Take(host)

		// An entry with no node is only listed.
		var entry fuse.EntryOut
		host.Ino = e.numbers.of(dir.dev, host.Ino)
		if host.Name != "." && host.Name != ".." {
			n, st, err := e.find(place{dir, host.Name})
			if errors.Is(err, unix.ENOENT) || err != nil && e.key.public {
				continue
			}
			if err == nil {
				entry = n.entry(dir, &st)
				host.Ino, host.Type = entry.Attr.Ino, uint32(n.kind>>12)
			}
			// This spares the directory's own descriptor, which find has just used, and the entry's.
			e.trimCache(2)
		}
		e.out = fuse.Append(fuse.Append(e.out, entry), host.Dirent)
		e.out = append(append(e.out, host.Name...), make([]byte, padding)...)
	}
}
