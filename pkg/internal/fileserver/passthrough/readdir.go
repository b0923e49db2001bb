package passthrough

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// cursor is a listing in progress. Folders are opened with no message, so a
// request gives only an offset; but seeking takes linear time on some file
// systems, so the request that continues a listing must not seek.
type cursor struct {
	dir    *node
	offset int64  // of the first entry in rest
	rest   []byte // read from the host and not yet sent
	buf    []byte
}

// cursors holds the most recent listings.
type cursors struct {
	all  [8]cursor
	next int
}

func (cs *cursors) drop(dir *node) {
	for i := range cs.all {
		if cs.all[i].dir == dir {
			cs.all[i].dir = nil
		}
	}
}

func (cs *cursors) at(dir *node, fd int, offset int64) (*cursor, error) {
	for i := range cs.all {
		if c := &cs.all[i]; c.dir == dir && c.offset == offset && offset != 0 {
			return c, nil
		}
	}
	cs.drop(dir)
	if _, err := unix.Seek(fd, offset, io.SeekStart); err != nil {
		return nil, err
	}
	cs.next = (cs.next + 1) % len(cs.all)
	c := &cs.all[cs.next]
	if c.buf == nil {
		c.buf = make([]byte, 8<<10)
	}
	c.dir, c.offset, c.rest = dir, offset, nil
	return c, nil
}

// hostEntry is a linux_dirent64.
type hostEntry struct {
	fuse.Dirent
	name   string
	length int
}

// peek returns the next entry, or io.EOF.
func (c *cursor) peek(fd int) (hostEntry, error) {
	if len(c.rest) == 0 {
		n, err := unix.Getdents(fd, c.buf)
		if err != nil {
			return hostEntry{}, err
		}
		if n == 0 {
			return hostEntry{}, io.EOF
		}
		c.rest = c.buf[:n]
	}
	b := c.rest
	length := int(binary.NativeEndian.Uint16(b[16:]))
	name, _, _ := bytes.Cut(b[19:length], []byte{0})
	return hostEntry{
		Dirent: fuse.Dirent{
			Ino: binary.NativeEndian.Uint64(b), Next: int64(binary.NativeEndian.Uint64(b[8:])),
			NameLen: uint32(len(name)), Type: uint32(b[18]),
		},
		name: string(name), length: length,
	}, nil
}

func (e *export) readdir(r *request) error {
	in, err := takeIO(r)
	if err != nil {
		return err
	}
	dir := r.node
	fd, err := dir.descriptor(reading)
	if err != nil {
		return err
	}
	c, err := e.cursors.at(dir, fd, in.Offset)
	if err != nil {
		return err
	}
	dir.shareData()

	const fixed = int(unsafe.Sizeof(fuse.EntryOut{}) + unsafe.Sizeof(fuse.Dirent{}))
	for start := len(e.out); ; {
		host, err := c.peek(fd)
		if err != nil {
			// References that were handed out must reach the guest.
			if errors.Is(err, io.EOF) || len(e.out) > start {
				return nil
			}
			return err
		}
		padding := -len(host.name) & 7
		if len(e.out)-start+fixed+len(host.name)+padding > int(in.Size) {
			return nil
		}
		c.rest, c.offset = c.rest[host.length:], host.Next

		// An entry with no node is only listed.
		var entry fuse.EntryOut
		host.Ino = e.numbers.of(dir.dev, host.Ino)
		if host.name != "." && host.name != ".." {
			n, st, err := e.find(place{dir, host.name})
			if errors.Is(err, unix.ENOENT) {
				continue
			}
			if err == nil {
				entry = n.entry(dir, &st)
				host.Ino, host.Type = entry.Attr.Ino, uint32(n.kind>>12)
			}
			// This spares the folder's own descriptor, which find has just used, and the entry's.
			e.trimCache(2)
		}
		e.out = fuse.Append(fuse.Append(e.out, entry), host.Dirent)
		e.out = append(append(e.out, host.name...), make([]byte, padding)...)
	}
}
