package fileserver

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// statusField returns a line of a /proc status file.
func statusField(t testing.TB, path, name string) string {
	t.Helper()
	_, rest, found := strings.Cut(get(t, path), "\n"+name+":")
	if !found {
		t.Fatalf("%s has no %s", path, name)
	}
	line, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(line)
}

func (h *host) peakMiB() int {
	return must(strconv.Atoi(strings.TrimSuffix(statusField(h.t, h.proc("status"), "VmHWM"), " kB")))(h.t) >> 10
}

// countUntilRefused returns how often f succeeds before it fails with want.
func countUntilRefused(t *testing.T, most int, want error, f func(i int) error) int {
	t.Helper()
	for i := range most + 1 {
		if err := f(i); err != nil {
			wantErr(t, "at the limit", err, want)
			return i
		}
	}
	t.Fatalf("still not refused after %d", most)
	return 0
}

func TestNodeLimit(t *testing.T) {
	d := startDouble(t, `"Nodes":100`, Export{Source: tmpfs(t)})
	mkdir := func(i int) error { return d.try(fuse.OpMkdir, root, encode(fuse.MkdirIn{}), cstring(strconv.Itoa(i))) }
	equal(t, "folders", countUntilRefused(t, 100, unix.ENFILE, mkdir), 99)
	d.send(fuse.OpForget, d.lookup(root, "0"), encode(uint64(2)))
	file := leadingID(d.ok(fuse.OpMknod, root, encode(fuse.MknodIn{Mode: unix.S_IFREG}), cstring("file")))
	wantErr(t, "one more name", d.try(fuse.OpLink, root, encode(file), cstring("link")), unix.ENFILE)
}

func TestDescriptorLimit(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, `"Descriptors":20`, Export{Source: export})
	file := d.lookup(root, "file")
	handle := d.open(file, unix.O_RDWR)
	countUntilRefused(t, 20, unix.ENOLCK, func(i int) error {
		return d.try(fuse.OpSetlk, file, encode(fuse.LockIn{Handle: handle, Owner: uint64(i)}))
	})
	d.ok(fuse.OpRelease, file, encode(fuse.ReleaseIn{Handle: handle}))
	opened := countUntilRefused(t, 20, unix.ENFILE, func(int) error {
		return d.try(fuse.OpTmpfile, root, encode(fuse.CreateIn{Flags: unix.O_RDWR}), cstring("/"))
	})
	equal(t, "open files, beside the export's own two", opened, 18)
	check(t, d.client.Release(t.Context(), "container"))
	d.connect(Export{Source: export})
	d.open(d.lookup(root, "file"), unix.O_RDONLY)
}

func TestLockWaiters(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, "", Export{Source: export})
	file := d.lookup(root, "file")
	handle := d.open(file, unix.O_RDWR)
	lock := func(owner uint64, at int64) []byte {
		return encode(fuse.LockIn{Handle: handle, Owner: owner, Lock: fuse.Lock{Type: unix.F_WRLCK, Start: at, End: at}})
	}
	d.ok(fuse.OpSetlk, file, lock(1, 1))
	d.ok(fuse.OpSetlk, file, lock(2, 2))
	waiting := d.send(fuse.OpSetlkw, file, lock(1, 2))
	wantErr(t, "a deadlock", d.try(fuse.OpSetlkw, file, lock(2, 1)), unix.EDEADLK)
	for range 1023 {
		d.send(fuse.OpSetlkw, file, lock(3, 1))
	}
	wantErr(t, "one waiter too many", d.try(fuse.OpSetlkw, file, lock(3, 1)), unix.ENOLCK)
	d.send(fuse.OpInterrupt, 0, encode(waiting))
	_, err := d.await(waiting)
	wantErr(t, "an interrupted wait", err, unix.EINTR)
}

// flood repeats a request without reading replies, until the server stops
// reading too.
func (d *double) flood(frame []byte) {
	batch := bytes.Repeat(frame, 1+(64<<10)/len(frame))
	for sent := 0; sent < 256<<20; sent += len(batch) {
		check(d.t, d.stream.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
		if _, err := d.stream.Write(batch); errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
	d.t.Error("the server keeps taking requests whose replies no one reads")
}

func TestFloodsAndStalls(t *testing.T) {
	for name, request := range map[string]func(d *double, file, handle uint64) []byte{
		"reads": func(d *double, file, handle uint64) []byte {
			return d.frame(fuse.OpRead, file, encode(fuse.IOIn{Handle: handle, Size: fileshare.MaxData}))
		},
		"fsyncs": func(d *double, file, handle uint64) []byte {
			return d.frame(fuse.OpFsync, file, encode(fuse.FsyncIn{Handle: handle}))
		},
		"syncs": func(*double, uint64, uint64) []byte {
			return fileshare.Frame{Kind: fileshare.KindSync, Payload: make([]byte, fileshare.TokenSize)}.Append(nil)
		},
		"writes beyond the rate": func(d *double, file, handle uint64) []byte {
			in := fuse.IOIn{Handle: handle, Size: fileshare.MaxData, OpenFlags: unix.O_APPEND}
			return d.frame(fuse.OpWrite, file, encode(in), make([]byte, in.Size))
		},
	} {
		t.Run(name, func(t *testing.T) {
			export := tmpfs(t)
			check(t, os.WriteFile(export+"/file", make([]byte, 1<<20), 0o644))
			d := startDouble(t, "", Export{Source: export, Budget: &Budget{BytesPerSecond: 1}})
			file, before := d.lookup(root, "file"), d.peakMiB()
			d.flood(request(d, file, d.open(file, unix.O_RDWR)))

			if grown := d.peakMiB() - before; grown > 48 {
				t.Errorf("the server grew by %d MiB", grown)
			}
			if size := stat(t, export+"/file").Size; size > 10<<20 {
				t.Errorf("%d bytes were written at one byte a second", size)
			}
			// The host's own calls do not wait for the guest.
			d.add(Export{Owner: "other", Source: export})
			check(t, d.client.Release(t.Context(), "container"))
		})
	}
}

func TestABusyHostDoesNotFloodTheGuest(t *testing.T) {
	export := tmpfs(t)
	check(t, as(0, 0, nil, export, "touch a b other"))
	d := startDouble(t, "", Export{Source: export})
	d.lookup(root, "a")
	d.lookup(root, "b")
	other := d.lookup(root, "other")
	d.whileStopped(func() {
		for range 2000 {
			check(t, unix.Renameat2(unix.AT_FDCWD, export+"/a", unix.AT_FDCWD, export+"/b", unix.RENAME_EXCHANGE))
		}
	})
	d.open(other, unix.O_RDONLY) // Its reply follows the notices of all earlier changes.
	if d.passedOver < 2 || d.passedOver > 100 {
		t.Errorf("the guest got %d notices about two names", d.passedOver)
	}
}

func TestAbsentNamesAreBounded(t *testing.T) {
	if !stress {
		t.Skip("set CSBX_STRESS=1 to run it")
	}
	d := startDouble(t, "", Export{Source: tmpfs(t)})
	before := d.peakMiB()
	for i := range 500_000 {
		d.lookup(root, fmt.Sprintf("%0255d", i))
	}
	if grown := d.peakMiB() - before; grown > 96 {
		t.Errorf("the server grew by %d MiB", grown)
	}
}
