package fuse

import (
	"bytes"
	"strings"

	"golang.org/x/sys/unix"
)

// Request is one message from a kernel that may be hostile.
type Request struct {
	InHeader
	Body Body
}

// Parse reports whether the message has a header, with the right length in it.
func Parse(message []byte) (Request, bool) {
	header, body, ok := Cut[InHeader](message)
	return Request{header, body}, ok && int(header.Len) == len(message)
}

// IsWriteBack reports whether a message writes pages of a shared mapping.
func IsWriteBack(message []byte) bool {
	r, _ := Parse(message)
	in, _, _ := Cut[IOIn](r.Body)
	return r.Opcode == OpWrite && in.IOFlags&WriteCache != 0
}

// Body is what has not been taken yet of a request. Its errors are fit for the reply.
type Body []byte

// Take consumes a structure.
func Take[T any](b *Body) (T, error) {
	v, rest, ok := Cut[T](*b)
	if !ok {
		return v, unix.EINVAL
	}
	*b = rest
	return v, nil
}

// Text consumes a non-empty, NUL-terminated string of at most limit bytes.
func (b *Body) Text(limit int) (string, error) {
	text, rest, ok := bytes.Cut(*b, []byte{0})
	if !ok || len(text) == 0 {
		return "", unix.EINVAL
	}
	if len(text) > limit {
		return "", unix.ENAMETOOLONG
	}
	*b = rest
	return string(text), nil
}

// Name consumes one path component. Every name of a guest's that reaches a system
// call has come through here.
func (b *Body) Name() (string, error) {
	name, err := b.Text(unix.NAME_MAX)
	if err == nil && (name == "." || name == ".." || strings.Contains(name, "/")) {
		return "", unix.EINVAL
	}
	return name, err
}

// LastName is Name for the end of a request: a NUL must not hide more.
func (b *Body) LastName() (string, error) {
	name, err := b.Name()
	if err == nil && len(*b) > 0 {
		return "", unix.EINVAL
	}
	return name, err
}
