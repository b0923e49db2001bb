package fileserver

import (
	"bytes"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// nameRequests returns every request that carries a name, given in a folder that
// holds "file".
func nameRequests(d *double, dir, file uint64, name string) map[string]error {
	d.t.Helper()
	n := cstring(name)
	return map[string]error{
		"lookup":      d.try(fuse.OpLookup, dir, n),
		"create":      d.try(fuse.OpCreate, dir, encode(fuse.CreateIn{Flags: unix.O_RDWR | unix.O_TRUNC}), n),
		"mkdir":       d.try(fuse.OpMkdir, dir, encode(fuse.MkdirIn{}), n),
		"mknod":       d.try(fuse.OpMknod, dir, encode(fuse.MknodIn{Mode: unix.S_IFIFO}), n),
		"link":        d.try(fuse.OpLink, dir, encode(file), n),
		"unlink":      d.try(fuse.OpUnlink, dir, n),
		"rmdir":       d.try(fuse.OpRmdir, dir, n),
		"rename to":   d.try(fuse.OpRename, root, encode(dir), cstring("file"), n),
		"rename from": d.try(fuse.OpRename2, dir, encode(fuse.RenameIn{NewDir: root}), n, cstring("new")),
	}
}

func TestBadNames(t *testing.T) {
	export, marker := guarded(t)
	check(t, os.Mkdir(export+"/dir", 0o755))
	d := startDouble(t, "", Export{Source: export})
	file, before := d.lookup(root, "file"), snapshot(t, export)
	for _, name := range []string{"", ".", "..", "../outside/marker", marker, "dir/new", "dir/", "file\x00hidden", strings.Repeat("n", 256)} {
		want := unix.EINVAL
		if len(name) > 255 {
			want = unix.ENAMETOOLONG
		}
		for request, err := range nameRequests(d, root, file, name) {
			wantErr(t, request+" "+name, err, want)
		}
		wantErr(t, "symlink "+name, d.try(fuse.OpSymlink, root, cstring(name), cstring("target")), want)
	}
	wantErr(t, "a name with no end", d.try(fuse.OpLookup, root, []byte("file")), unix.EINVAL)
	equal(t, "the export", snapshot(t, export), before)
}

func TestSymlinksAreNotFollowed(t *testing.T) {
	export, marker := guarded(t)
	check(t, errors.Join(os.Symlink(marker, export+"/absolute"), os.Symlink("../outside", export+"/relative"), os.Symlink("file", export+"/inner")))
	d := startDouble(t, "", Export{Source: export, Root: true})
	file, before := d.lookup(root, "file"), stat(t, export+"/file")
	for _, name := range []string{"absolute", "relative", "inner"} {
		link := d.lookup(root, name)
		for request, err := range nameRequests(d, link, file, "marker") {
			wantErr(t, request, err, unix.ENOTDIR)
		}
		wantErr(t, "read", d.try(fuse.OpRead, link, encode(fuse.IOIn{Size: 9})), unix.EINVAL)
		wantErr(t, "write", d.write(link, 0, "x"), unix.EINVAL)
		wantErr(t, "list", d.try(fuse.OpReaddirplus, link, encode(fuse.IOIn{Size: 4096})), unix.ENOTDIR)
		wantErr(t, "truncate", d.try(fuse.OpSetattr, link, encode(fuse.SetattrIn{Valid: fuse.SetSize})), unix.EINVAL)
		wantErr(t, "chmod", d.try(fuse.OpSetattr, link, encode(fuse.SetattrIn{Valid: fuse.SetMode})), unix.EOPNOTSUPP)
		wantErr(t, "setxattr", d.setxattr(link, "user.a", nil), unix.EPERM)
		wantErr(t, "create", d.try(fuse.OpCreate, root, encode(fuse.CreateIn{Flags: unix.O_RDWR | unix.O_TRUNC}), cstring(name)), unix.ESTALE)
		d.ok(fuse.OpSetattr, link, encode(fuse.SetattrIn{Valid: fuse.SetUID | fuse.SetMtime, UID: 7}))
		d.ok(fuse.OpLink, root, encode(link), cstring(name+"2"))
		st := stat(t, export+"/"+name+"2")
		equal(t, "the link itself", [3]int64{int64(st.Mode & unix.S_IFMT), int64(st.Uid), st.Mtim.Sec}, [3]int64{unix.S_IFLNK, 7, 0})
	}
	equal(t, "a target inside the export", stat(t, export+"/file"), before)
}

func TestSymlinkSwapsWhileRequestsRun(t *testing.T) {
	// A symlink out of the export is stopped three times over. The decoy, a folder
	// inside it, shows whether the server checks what a name leads to.
	for _, partner := range []string{"link", "decoy"} {
		for name, watches := range map[string]string{"watched": "", "unwatched": `,"Watches":0`} {
			t.Run(partner+" "+name, func(t *testing.T) {
				export, marker := guarded(t)
				check(t, os.Symlink(filepath.Dir(marker), export+"/link"))
				check(t, as(0, 0, nil, export, "mkdir dir decoy; printf inside >dir/marker; printf decoy >decoy/marker"))
				requestWhileSwapping(startDouble(t, `"CachedDescriptors":0`+watches, Export{Source: export, Root: true}), export+"/dir", export+"/"+partner)
				equal(t, "the decoy", get(t, export+"/decoy/marker"), "decoy")
			})
		}
	}
}

// requestWhileSwapping uses "dir/marker" while the host exchanges two paths,
// which end as they began.
func requestWhileSwapping(d *double, a, b string) {
	dir := d.lookup(root, "dir")
	file := d.lookup(dir, "marker")
	var swapper sync.WaitGroup
	defer swapper.Wait()
	for range rounds(100) {
		// The number is odd, so that rounds start from both states.
		swapper.Go(func() {
			for range 51 {
				wantErr(d.t, "exchange", unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE), nil)
			}
		})
		// The first try may be told to look the name up again.
		opened, err := d.call(fuse.OpOpen, file, encode(fuse.OpenIn{Flags: unix.O_RDWR}))
		if err != nil {
			opened, err = d.call(fuse.OpOpen, file, encode(fuse.OpenIn{Flags: unix.O_RDWR}))
		}
		if err == nil {
			handle := leadingID(opened)
			equal(d.t, "contents", string(d.ok(fuse.OpRead, file, encode(fuse.IOIn{Handle: handle, Size: 99}))), "inside")
			check(d.t, d.write(file, handle, "inside"))
			d.ok(fuse.OpRelease, file, encode(fuse.ReleaseIn{Handle: handle}))
		}
		_ = d.try(fuse.OpLookup, dir, cstring("marker"))
		_ = d.try(fuse.OpMkdir, dir, encode(fuse.MkdirIn{}), cstring("new"))
		_ = d.try(fuse.OpLookup, root, cstring("dir"))
		swapper.Wait()
	}
}

func TestReplacedFileIsNotTakenForTheOld(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, `"CachedDescriptors":0,"Watches":0`, Export{Source: export, Root: true})
	file := d.lookup(root, "file")
	check(t, as(0, 0, nil, export, "echo new >new; mv new file"))
	wantErr(t, "truncate", d.try(fuse.OpSetattr, file, encode(fuse.SetattrIn{Valid: fuse.SetSize})), unix.ESTALE)
}

func TestNoDevices(t *testing.T) {
	export, _ := guarded(t)
	// No driver has these numbers.
	check(t, errors.Join(unix.Mknod(export+"/char", unix.S_IFCHR, 0), unix.Mknod(export+"/block", unix.S_IFBLK, 0), unix.Mkfifo(export+"/fifo", 0)))
	d := startDouble(t, "", Export{Source: export})
	before := snapshot(t, export)
	for _, kind := range []uint32{unix.S_IFCHR, unix.S_IFBLK} {
		wantErr(t, "mknod", d.try(fuse.OpMknod, root, encode(fuse.MknodIn{Mode: kind}), cstring("new")), unix.EPERM)
	}
	whiteout := encode(fuse.RenameIn{NewDir: root, Flags: unix.RENAME_WHITEOUT})
	wantErr(t, "whiteout", d.try(fuse.OpRename2, root, whiteout, cstring("file"), cstring("new")), unix.EINVAL)
	wantErr(t, "link", d.try(fuse.OpLink, root, encode(d.lookup(root, "char")), cstring("new")), unix.EPERM)
	for _, name := range []string{"char", "block", "fifo"} {
		node := d.lookup(root, name)
		wantErr(t, "open", d.try(fuse.OpOpen, node, encode(fuse.OpenIn{})), unix.EINVAL)
		wantErr(t, "truncate", d.try(fuse.OpSetattr, node, encode(fuse.SetattrIn{Valid: fuse.SetSize})), unix.EINVAL)
		wantErr(t, "create", d.try(fuse.OpCreate, root, encode(fuse.CreateIn{Flags: unix.O_RDWR}), cstring(name)), unix.ESTALE)
	}
	equal(t, "the export", snapshot(t, export), before)
}

func TestWritesClearPrivileges(t *testing.T) {
	export, _ := guarded(t)
	path := export + "/file"
	d := startDouble(t, "", Export{Source: export})
	file := d.lookup(root, "file")
	handle := d.open(file, unix.O_RDWR)
	for name, change := range map[string]func() error{
		"write":    func() error { return d.write(file, handle, "x") },
		"truncate": func() error { return d.try(fuse.OpSetattr, file, encode(fuse.SetattrIn{Valid: fuse.SetSize, Size: 1})) },
		"O_TRUNC": func() error {
			_ = d.try(fuse.OpOpen, file, encode(fuse.OpenIn{})) // This one hears of the new mode.
			return d.try(fuse.OpOpen, file, encode(fuse.OpenIn{Flags: unix.O_TRUNC}))
		},
		"fallocate": func() error {
			return d.try(fuse.OpFallocate, file, encode(fuse.FallocateIn{Handle: handle, Length: 9}))
		},
	} {
		check(t, errors.Join(unix.Chmod(path, 0o6755), d.setxattr(file, "security.capability", capability)))
		check(t, change())
		equal(t, "mode after "+name, describe(t, path), "0:0 755")
		_, err := unix.Getxattr(path, "security.capability", nil)
		wantErr(t, "capability after "+name, err, unix.ENODATA)
	}
}

func TestXattrAllowList(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, "", Export{Source: export})
	file := d.lookup(root, "file")
	check(t, d.setxattr(file, "user.fine", []byte("x")))
	for _, name := range []string{"trusted.overlay.opaque", "user.overlay.redirect", "security.csbx"} {
		check(t, unix.Setxattr(export+"/file", name, []byte("host"), 0))
		wantErr(t, "set "+name, d.setxattr(file, name, []byte("x")), unix.EOPNOTSUPP)
		wantErr(t, "remove "+name, d.try(fuse.OpRemovexattr, file, cstring(name)), unix.EOPNOTSUPP)
		wantErr(t, "get "+name, d.try(fuse.OpGetxattr, file, encode(fuse.Count{N: 99}), cstring(name)), unix.ENODATA)
	}
	equal(t, "list", string(d.ok(fuse.OpListxattr, file, encode(fuse.Count{N: math.MaxUint32}))), "user.fine\x00")
}

func TestReadOnly(t *testing.T) {
	export, _ := guarded(t)
	mountAt(t, export+"/mount", "tmpfs", "")
	e := Export{Source: export, ReadOnly: true, Recursive: true}
	d := startDouble(t, "", e)
	file, before := d.lookup(root, "file"), snapshot(t, export)
	results := nameRequests(d, d.lookup(root, "mount"), file, "new")
	delete(results, "lookup")
	results["open"] = d.try(fuse.OpOpen, file, encode(fuse.OpenIn{Flags: unix.O_WRONLY}))
	results["O_TRUNC"] = d.try(fuse.OpOpen, file, encode(fuse.OpenIn{Flags: unix.O_TRUNC}))
	results["write"] = d.write(file, d.open(file, unix.O_RDONLY), "x")
	results["chmod"] = d.try(fuse.OpSetattr, file, encode(fuse.SetattrIn{Valid: fuse.SetMode}))
	results["setxattr"] = d.setxattr(file, "user.a", nil)
	for request, err := range results {
		wantErr(t, request, err, unix.EROFS)
	}
	equal(t, "the export", snapshot(t, export), before)

	// The mounts hold even if the server's own checks do not.
	var source survey
	defer source.close()
	check(t, source.read(e))
	tree := must(cloneTree(source.parts[0], true))(t)
	defer unix.Close(tree)
	for _, path := range []string{".", "mount"} {
		fd := must(unix.Openat(tree, path, unix.O_PATH|unix.O_CLOEXEC, 0))(t)
		var fs unix.Statfs_t
		check(t, errors.Join(unix.Fstatfs(fd, &fs), unix.Close(fd)))
		equal(t, "flags of "+path, fs.Flags&(unix.ST_RDONLY|unix.ST_NODEV), unix.ST_RDONLY|unix.ST_NODEV)
	}
}

func TestSingleFileExportsNothingElse(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, "", Export{Source: export + "/file"})
	for request, err := range nameRequests(d, root, root, "file") {
		wantErr(t, request, err, unix.ENOTDIR)
	}
	check(t, d.write(root, d.open(root, unix.O_WRONLY), "TE"))
	equal(t, "contents", get(t, export+"/file"), "TExt\n")
}

func TestBadHandlesLengthsAndOrder(t *testing.T) {
	export, _ := guarded(t)
	put(t, export+"/other", "")
	d := startDouble(t, "", Export{Source: export})
	file, other := d.lookup(root, "file"), d.lookup(root, "other")
	handle := d.open(file, unix.O_RDWR)
	transfer := func(op fuse.Opcode, in fuse.IOIn, data string) error {
		in.Handle = handle
		return d.try(op, file, encode(in), []byte(data))
	}
	wantErr(t, "an unknown node", d.try(fuse.OpGetattr, 1<<40), unix.ESTALE)
	wantErr(t, "an unknown handle", d.write(file, 1<<40, "x"), unix.EBADF)
	wantErr(t, "another file's handle", d.write(other, handle, "x"), unix.EBADF)
	wantErr(t, "a handle for reading", d.write(file, d.open(file, unix.O_RDONLY), "x"), unix.EBADF)
	wantErr(t, "an unknown opcode", d.try(4096, file), unix.ENOSYS)
	wantErr(t, "a huge read", transfer(fuse.OpRead, fuse.IOIn{Size: math.MaxUint32}, ""), unix.EINVAL)
	wantErr(t, "a negative offset", transfer(fuse.OpWrite, fuse.IOIn{Offset: -1, Size: 1}, "x"), unix.EINVAL)
	wantErr(t, "an offset that wraps", transfer(fuse.OpWrite, fuse.IOIn{Offset: math.MaxInt64, Size: 1}, "x"), unix.EINVAL)
	wantErr(t, "missing data", transfer(fuse.OpWrite, fuse.IOIn{Size: 100}, "x"), unix.EINVAL)
	wantErr(t, "a backward lock", d.try(fuse.OpSetlk, file, encode(fuse.LockIn{Handle: handle, Lock: fuse.Lock{Start: 9}})), unix.EINVAL)
	d.uid = math.MaxUint32
	wantErr(t, "an impossible owner", d.try(fuse.OpMkdir, root, encode(fuse.MkdirIn{}), cstring("d")), unix.EPERM)
	d.uid = 0

	// Every opcode, with every length of body that is too short or just nonsense.
	put(t, export+"/scratch", "")
	nodes := []uint64{root, d.lookup(root, "scratch")}
	for op := range fuse.Opcode(64) {
		for size := range 100 {
			d.send(op, nodes[size%2], bytes.Repeat([]byte{'/'}, size))
		}
		d.ok(fuse.OpGetattr, root)
	}

	// Forgetting too much loses a node, but not while it is open, and not the root.
	for _, node := range []uint64{root, file, other, other} {
		d.send(fuse.OpForget, node, encode(uint64(math.MaxUint64)))
	}
	wantErr(t, "a forgotten node", d.try(fuse.OpGetattr, other), unix.ESTALE)
	check(t, d.write(file, handle, "t"))
	d.ok(fuse.OpRelease, file, encode(fuse.ReleaseIn{Handle: handle}))
	wantErr(t, "a second release", d.try(fuse.OpRelease, file, encode(fuse.ReleaseIn{Handle: handle})), unix.EBADF)
	equal(t, "contents", get(t, export+"/file"), "text\n")

	d.export = d.add(Export{Source: export, ReadOnly: true}).ID
	wantErr(t, "a request before INIT", d.try(fuse.OpGetattr, root), unix.ESTALE)
	d.connect(Export{Source: export, ReadOnly: true})
	wantErr(t, "another export's node", d.try(fuse.OpGetattr, file), unix.ESTALE)
	d.export = 999
	wantErr(t, "an unknown export", d.try(fuse.OpInit, 0), unix.ESTALE)
}

func TestBrokenFramingEndsTheServer(t *testing.T) {
	for words, stream := range map[string][]byte{
		"exceeds the limit": bytes.Repeat([]byte{0xff}, fileshare.HeaderSize),
		"unknown kind":      fileshare.Frame{Kind: fileshare.KindPrune}.Append(nil),
		"does not match":    fileshare.Frame{Kind: fileshare.KindMessage, Payload: encode(fuse.InHeader{Len: 4096})}.Append(nil),
		"token of 0 bytes":  fileshare.Frame{Kind: fileshare.KindSync}.Append(nil),
	} {
		h := startHost(t, "")
		must(h.stream.Write(stream))(t)
		must(io.Copy(io.Discard, h.stream))(t)
		wantText(t, h.server.Wait(), words)
		h.server = nil
	}
}
