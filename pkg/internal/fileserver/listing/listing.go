// Package listing reads directories for requests that give only an offset. Seeking
// takes linear time on some file systems, so one that continues a listing must not seek.
package listing

import (
	"bytes"
	"encoding/binary"
	"io"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// Cursor is a listing in progress.
type Cursor struct {
	fd     int
	offset int64  // of the first entry in rest
	rest   []byte // read from the host and not yet taken
	buf    []byte
}

// Cursors holds the most recent listings.
type Cursors struct {
	all  [8]Cursor
	next int
}

// Drop must follow the closing of a descriptor, whose number will be reused.
func (cs *Cursors) Drop(fd int) {
	for i := range cs.all {
		if cs.all[i].fd == fd {
			cs.all[i].fd = -1
		}
	}
}

// At returns a cursor at an offset of an open directory.
func (cs *Cursors) At(fd int, offset int64) (*Cursor, error) {
	for i := range cs.all {
		if c := &cs.all[i]; c.fd == fd && c.offset == offset && offset != 0 {
			return c, nil
		}
	}
	cs.Drop(fd)
	if _, err := unix.Seek(fd, offset, io.SeekStart); err != nil {
		return nil, err
	}
	cs.next = (cs.next + 1) % len(cs.all)
	c := &cs.all[cs.next]
	if c.buf == nil {
		c.buf = make([]byte, 8<<10)
	}
	c.fd, c.offset, c.rest = fd, offset, nil
	return c, nil
}

// Entry is a linux_dirent64.
type Entry struct {
	fuse.Dirent
	Name   string
	length int
}

// Peek returns the next entry, or io.EOF.
func (c *Cursor) Peek() (Entry, error) {
	if len(c.rest) == 0 {
		n, err := unix.Getdents(c.fd, c.buf)
		if err != nil {
			return Entry{}, err
		}
		if n == 0 {
			return Entry{}, io.EOF
		}
		c.rest = c.buf[:n]
	}
	b := c.rest
	length := int(binary.NativeEndian.Uint16(b[16:]))
	name, _, _ := bytes.Cut(b[19:length], []byte{0})
	return Entry{
		Dirent: fuse.Dirent{
			Ino: binary.NativeEndian.Uint64(b), Next: int64(binary.NativeEndian.Uint64(b[8:])),
			NameLen: uint32(len(name)), Type: uint32(b[18]),
		},
		Name: string(name), length: length,
	}, nil
}

// Take moves past the entry that Peek has returned.
func (c *Cursor) Take(e Entry) { c.rest, c.offset = c.rest[e.length:], e.Next }
