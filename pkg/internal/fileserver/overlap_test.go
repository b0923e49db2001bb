package fileserver

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

func sameFile(t *testing.T, a, b string) {
	t.Helper()
	if first, second := stat(t, a), stat(t, b); first.Dev != second.Dev || first.Ino != second.Ino {
		t.Errorf("%s and %s are two files", a, b)
	}
}

func TestTwoPathsAreOneFile(t *testing.T) {
	for name, c := range map[string]struct {
		outer      Export
		innerFirst bool
	}{
		"outer first":         {},
		"inner first":         {innerFirst: true},
		"in the root":         {outer: Export{Root: true}},
		"a read-only outer":   {outer: Export{ReadOnly: true}},
		"both, the other way": {outer: Export{ReadOnly: true}, innerFirst: true},
	} {
		t.Run(name, func(t *testing.T) {
			s, host := startSandbox(t, ""), folder(t)
			check(t, os.MkdirAll(host+"/tmp/home/sub", 0o755))
			var outer, inner string
			if c.outer.Source = host; c.innerFirst {
				inner, outer = s.share(Export{Source: host + "/tmp/home"}), s.share(c.outer)
			} else {
				outer = s.share(c.outer)
				stat(t, outer+"/tmp/home/sub")
				inner = s.share(Export{Source: host + "/tmp/home"})
			}
			home := outer + "/tmp/home"
			for round := range 100 {
				put(t, inner+"/sub/f", strings.Repeat("x", round))
				equal(t, "size", stat(t, home+"/sub/f").Size, int64(round))
				check(t, os.Remove(inner+"/sub/f"))
				wantErr(t, "after the removal", unix.Access(home+"/sub/f", 0), unix.ENOENT)
			}

			listener := must(net.Listen("unix", inner+"/socket"))(t)
			defer listener.Close()
			check(t, must(net.Dial("unix", home+"/socket"))(t).Close())
			check(t, unix.Mkfifo(inner+"/fifo", 0o644))
			reader := open(t, home+"/fifo", os.O_RDONLY|unix.O_NONBLOCK)
			must(open(t, inner+"/fifo", os.O_WRONLY|unix.O_NONBLOCK).WriteString("x"))(t)
			equal(t, "bytes from the FIFO", must(reader.Read(make([]byte, 9)))(t), 1)

			put(t, inner+"/f", "")
			sameFile(t, home+"/f", s.share(Export{Source: host + "/tmp/home/f"}))
			if c.outer.ReadOnly {
				wantErr(t, "by the read-only path", os.Remove(home+"/f"), unix.EROFS)
				return
			}
			check(t, os.Link(home+"/f", outer+"/link"))
			check(t, os.Rename(home+"/f", outer+"/moved"))
			check(t, os.Rename(outer+"/moved", home+"/sub/back"))
			sameFile(t, inner+"/sub/back", outer+"/link")
		})
	}
}

func TestALaterMountLeavesADirectoryInItsPlace(t *testing.T) {
	s, host, outer := shared(t)
	check(t, os.MkdirAll(host+"/a/b", 0o755))
	held := fmt.Sprint("/proc/self/fd/", open(t, outer+"/a/b", os.O_RDONLY).Fd())
	s.share(Export{Owner: "later", Source: host + "/a/b"})
	equal(t, "its path", must(os.Readlink(held))(t), outer+"/a/b")
}

func TestMountinfoNamesTheSource(t *testing.T) {
	_, host, guest := shared(t)
	if want := host + " " + guest + " "; !strings.Contains(get(t, "/proc/self/mountinfo"), want) {
		t.Errorf("no line has %q", want)
	}
}

func TestAPlainBindShowsWhatARecursiveOneCovers(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	check(t, as(0, 0, nil, host, "mkdir -p a/point; printf under >a/point/f"))
	put(t, mountAt(t, host+"/a/point", "tmpfs", "")+"/f", "over")
	whole, part := s.share(Export{Source: host, Recursive: true}), s.share(Export{Source: host + "/a", Recursive: true})
	plain := s.share(Export{Source: host + "/a"})
	equal(t, "contents", get(t, whole+"/a/point/f")+get(t, part+"/point/f")+get(t, plain+"/point/f"), "overoverunder")
	sameFile(t, whole+"/a", part)
}

// top returns the node of a source, as the guest's agent would look it up.
func (d *double) top(m Shared) uint64 {
	node := uint64(fuse.RootID)
	for name := range strings.SplitSeq(m.Source, "/") {
		node = d.lookup(node, name)
	}
	return node
}

func TestOnlyAWritableMountLetsAHostileGuestWrite(t *testing.T) {
	host := folder(t)
	check(t, as(0, 0, nil, host, "mkdir -p ro/rw other; touch ro/f ro/rw/f"))
	d := startDouble(t, "", Export{Source: host + "/ro", ReadOnly: true})
	mkdir := func(dir uint64) error {
		return d.try(fuse.OpMkdir, dir, encode(fuse.MkdirIn{}), cstring(fmt.Sprint(d.unique)))
	}
	inner := d.lookup(root, "rw")
	file := d.lookup(inner, "f")
	reader := d.open(file, unix.O_RDONLY)
	wantErr(t, "before the writable mount", mkdir(inner), unix.EROFS)

	equal(t, "its top", d.top(d.add(Export{Owner: "writer", Source: host + "/ro/rw"})), inner)
	other := d.top(d.add(Export{Owner: "writer", Source: host + "/other"}))
	writer := d.open(file, unix.O_RDWR)
	check(t, errors.Join(mkdir(inner), mkdir(other), d.write(file, writer, "new")))
	wantErr(t, "above it", mkdir(root), unix.EROFS)
	wantErr(t, "a link from the read-only part", d.try(fuse.OpLink, inner, encode(d.lookup(root, "f")), cstring("link")), unix.EXDEV)
	wantErr(t, "a move to it", d.try(fuse.OpRename, inner, encode(root), cstring("f"), cstring("moved")), unix.EXDEV)

	check(t, d.client.Release(t.Context(), "writer"))
	wantErr(t, "after its release", mkdir(inner), unix.EROFS)
	wantErr(t, "the open file", d.write(file, writer, "late"), unix.EROFS)
	wantErr(t, "what only that container had", mkdir(other), unix.ESTALE)
	equal(t, "what is still read", string(d.ok(fuse.OpRead, file, encode(fuse.IOIn{Handle: reader, Size: 9}))), "new")
}

func TestAnInnerMountOutlivesTheOuter(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, os.MkdirAll(host+"/inner/dir", 0o755))
	outer, inner := s.share(Export{Owner: "first", Source: host}), s.share(Export{Source: host + "/inner"})
	stat(t, outer+"/inner/dir")
	named, removed := open(t, inner+"/dir/named", os.O_RDWR|os.O_CREATE), open(t, inner+"/removed", os.O_RDWR|os.O_CREATE)
	check(t, errors.Join(os.Remove(inner+"/removed"), s.client.Release(t.Context(), "first")))
	must(named.WriteString("text"))(t)
	must(removed.WriteString("text"))(t)
	check(t, os.Rename(inner+"/dir/named", inner+"/moved"))
	equal(t, "on the host", get(t, host+"/inner/moved"), "text")
}

func TestARestoredGuestKeepsItsOverlap(t *testing.T) {
	for _, apart := range []bool{false, true} {
		s, host := startSandbox(t, ""), folder(t)
		check(t, os.Mkdir(host+"/home", 0o755))
		exports := func(outer, inner string) []Export {
			return []Export{{Source: outer, Path: "/work", Name: "work"}, {Source: inner + "/home", Path: "/home", Name: "home"}}
		}
		outer, inner := s.share(exports(host, host)[0]), s.share(exports(host, host)[1])
		put(t, outer+"/home/f", "old")
		first, second := copyOf(t, host), copyOf(t, host)
		if apart {
			wantText(t, s.moveTo(must(s.save())(t), exports(first, second)), `one source on both "/work/home" and "/home"`)
			continue
		}
		check(t, s.moveTo(must(s.save())(t), exports(first, first)))
		put(t, inner+"/f", "new")
		equal(t, "contents", get(t, outer+"/home/f")+get(t, first+"/home/f")+get(t, host+"/home/f"), "newnewold")
	}
}
