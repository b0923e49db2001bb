package fileserver

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// double plays a guest kernel that sends whatever a test likes.
type double struct {
	*host
	in     *bufio.Reader
	export fileshare.ExportID
	unique uint64
	uid    uint32
	pid    uint32
	// passedOver counts the frames that were not the reply awaited.
	passedOver int
	// forecast is the latest.
	forecast fileshare.Forecast
}

// root is the exported folder or file, the one entry of the FUSE mount's root.
const root = fuse.RootID + 1

func startDouble(t testing.TB, limits string, e Export) *double {
	t.Helper()
	h := startHost(t, limits)
	check(t, h.stream.SetDeadline(time.Now().Add(5*testDeadline)))
	d := &double{host: h, in: bufio.NewReader(h.stream)}
	d.connect(e)
	return d
}

// connect adds an export, and directs requests at it.
func (d *double) connect(e Export) {
	d.t.Helper()
	d.export = d.add(e).Export
	d.ok(fuse.OpInit, 0, encode(fuse.InitIn{Major: fuse.Major, Minor: fuse.Minor, Flags: math.MaxUint32}))
}

func encode[T any](v T) []byte { return fuse.Append(nil, v) }

func cstring(s string) []byte { return append([]byte(s), 0) }

func (d *double) frame(op fuse.Opcode, node uint64, parts ...[]byte) []byte {
	body := bytes.Join(parts, nil)
	d.unique++
	header := fuse.InHeader{Len: uint32(40 + len(body)), Opcode: op, Unique: d.unique, Node: node, UID: d.uid, PID: d.pid}
	return fileshare.Frame{Kind: fileshare.KindMessage, Export: d.export, Payload: append(encode(header), body...)}.Append(nil)
}

func (d *double) send(op fuse.Opcode, node uint64, parts ...[]byte) (unique uint64) {
	d.t.Helper()
	must(d.stream.Write(d.frame(op, node, parts...)))(d.t)
	return d.unique
}

// await returns the reply to a request, passing over all other frames.
func (d *double) await(unique uint64) ([]byte, error) {
	d.t.Helper()
	for {
		header := make([]byte, fileshare.HeaderSize)
		must(io.ReadFull(d.in, header))(d.t)
		frame, size, err := fileshare.ParseHeader(header)
		payload := make([]byte, must(size, err)(d.t))
		must(io.ReadFull(d.in, payload))(d.t)
		if frame.Kind == fileshare.KindForecast {
			d.forecast, _, _ = fuse.Cut[fileshare.Forecast](payload)
		}
		if frame.Kind == fileshare.KindTime || frame.Kind == fileshare.KindForecast {
			continue
		}
		if out, body, ok := fuse.Cut[fuse.OutHeader](payload); ok && out.Unique == unique {
			if out.Error != 0 {
				return nil, unix.Errno(-out.Error)
			}
			return body, nil
		}
		d.passedOver++
	}
}

func (d *double) call(op fuse.Opcode, node uint64, parts ...[]byte) ([]byte, error) {
	d.t.Helper()
	return d.await(d.send(op, node, parts...))
}

func (d *double) try(op fuse.Opcode, node uint64, parts ...[]byte) error {
	d.t.Helper()
	_, err := d.call(op, node, parts...)
	return err
}

func (d *double) ok(op fuse.Opcode, node uint64, parts ...[]byte) []byte {
	d.t.Helper()
	return must(d.call(op, node, parts...))(d.t)
}

// leadingID returns the node or handle that starts a reply.
func leadingID(reply []byte) uint64 { return binary.NativeEndian.Uint64(reply) }

func (d *double) lookup(dir uint64, name string) uint64 {
	d.t.Helper()
	return leadingID(d.ok(fuse.OpLookup, dir, cstring(name)))
}

func (d *double) open(node uint64, flags uint32) uint64 {
	d.t.Helper()
	return leadingID(d.ok(fuse.OpOpen, node, encode(fuse.OpenIn{Flags: flags})))
}

func (d *double) write(node, handle uint64, data string) error {
	d.t.Helper()
	return d.try(fuse.OpWrite, node, encode(fuse.IOIn{Handle: handle, Size: uint32(len(data))}), []byte(data))
}

func (d *double) setxattr(node uint64, name string, value []byte) error {
	d.t.Helper()
	return d.try(fuse.OpSetxattr, node, encode(fuse.SetxattrIn{Size: uint32(len(value))}), cstring(name), value)
}

// guarded returns a folder to export, holding "file", beside a marker file. The
// test fails if anything opens or changes the marker or its folder.
func guarded(t *testing.T) (export, marker string) {
	base := folder(t)
	export, marker = base+"/export", base+"/outside/marker"
	check(t, as(0, 0, nil, base, "mkdir export outside; echo secret >outside/marker; echo text >export/file"))
	events := must(unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK))(t)
	for _, path := range []string{base + "/outside", marker} {
		must(unix.InotifyAddWatch(events, path, unix.IN_ALL_EVENTS))(t)
	}
	must(unix.InotifyAddWatch(events, base, unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE))(t)
	t.Cleanup(func() {
		defer unix.Close(events)
		if n, _ := unix.Read(events, make([]byte, 4096)); n > 0 {
			t.Error("something outside the export was touched")
		}
	})
	return export, marker
}
