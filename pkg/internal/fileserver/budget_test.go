package fileserver

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const budgetSize = 1 << 20

var oneMiB = &Budget{Bytes: budgetSize}

func layerOn(source string) Export {
	return Export{Source: source, Path: "/", Name: "root", Root: true, Budget: oneMiB}
}

// used returns what statfs says of a budget, in KiB.
func used(t *testing.T, dir string) int {
	t.Helper()
	var fs unix.Statfs_t
	check(t, unix.Statfs(dir, &fs))
	equal(t, "the size of "+dir, int64(fs.Blocks)*fs.Frsize, budgetSize)
	return int(fs.Blocks-fs.Bavail) * int(fs.Frsize) >> 10
}

func wantUsed(t *testing.T, what, dir string, least, most int) {
	t.Helper()
	if got := used(t, dir); got < least || got > most {
		t.Errorf("%s: %d KiB are used, want %d to %d", what, got, least, most)
	}
}

func fill(path string, kib int) error { return os.WriteFile(path, make([]byte, kib<<10), 0o644) }

func TestABudgetBoundsWhatIsHeldAndDeletingGivesItBack(t *testing.T) {
	const step = 8192
	for name, spend := range map[string]func(f *os.File, dir string, i int64) error{
		"writes": func(f *os.File, _ string, _ int64) error { _, err := f.Write(make([]byte, step)); return err },
		"sparse": func(f *os.File, _ string, i int64) error { _, err := f.WriteAt([]byte{1}, i*step); return err },
		"growth": func(f *os.File, _ string, i int64) error { return f.Truncate(i * step) },
		"fallocate": func(f *os.File, _ string, i int64) error {
			return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, i*step, step)
		},
		"xattrs": func(f *os.File, _ string, i int64) error {
			return unix.Fsetxattr(int(f.Fd()), fmt.Sprint("user.", i), make([]byte, step-100), 0)
		},
		"empty files": func(_ *os.File, dir string, i int64) error { return fill(fmt.Sprint(dir, "/", i), 0) },
		"directories": func(_ *os.File, dir string, i int64) error { return os.Mkdir(fmt.Sprint(dir, "/", i), 0o755) },
		"symlinks":    func(_ *os.File, dir string, i int64) error { return os.Symlink("x", fmt.Sprint(dir, "/", i)) },
		"links":       func(f *os.File, dir string, i int64) error { return os.Link(f.Name(), fmt.Sprint(dir, "/", i)) },
	} {
		t.Run(name, func(t *testing.T) {
			// Of the usual file systems, XFS takes that many attributes.
			source := map[bool]func(testing.TB) string{false: folder, true: xfs}[name == "xattrs"]
			s := startSandbox(t, "")
			for _, e := range []Export{{Source: source(t), Budget: oneMiB}, layerOn(overlayOn(t, folder(t)))} {
				if e.Root && name == "xattrs" {
					continue
				}
				m := s.add(e)
				guest := s.mount(m)
				check(t, os.Mkdir(guest+"/d", 0o755))
				f := open(t, guest+"/d/f", os.O_CREATE|os.O_RDWR)
				count := countUntilRefused(t, budgetSize/4096, unix.ENOSPC, func(i int) error { return spend(f, guest+"/d", int64(i)) })
				if least := budgetSize/step - 4; count < least && name != "xattrs" || count < least/3 {
					t.Errorf("refused after only %d steps", count)
				}
				wantUsed(t, "when it is full", guest, 1024-16, 1024)
				s.sync()
				eventually(t, "the agent hears of it", func() bool { return s.ask("refused", fmt.Sprint(m.ID)) == nil })
				if !e.Root {
					wantErr(t, "the owner's other mount", fill(s.share(Export{Source: folder(t), Budget: oneMiB})+"/f", 32), unix.ENOSPC)
					check(t, fill(s.share(Export{Owner: "other", Source: folder(t), Budget: oneMiB})+"/f", 32))
				}
				check(t, errors.Join(f.Close(), os.RemoveAll(guest+"/d")))
				eventually(t, "the room is free", func() bool { return used(t, guest) <= 16 })
			}
		})
	}
}

func TestRoomIsFreeAtOnceAndCanBeUsedAgainAndAgain(t *testing.T) {
	s := startSandbox(t, "")
	for _, e := range []Export{{Source: folder(t), Budget: oneMiB}, layerOn(overlayOn(t, folder(t)))} {
		guest := s.share(e)
		for range rounds(10) {
			check(t, errors.Join(fill(guest+"/a", 900), fill(guest+"/a", 900), os.Remove(guest+"/a")))
			check(t, errors.Join(fill(guest+"/a", 450), fill(guest+"/b", 450), os.Rename(guest+"/b", guest+"/a"), fill(guest+"/b", 450)))
			check(t, errors.Join(os.Remove(guest+"/a"), os.Remove(guest+"/b")))
			wantUsed(t, "after all is deleted", guest, 0, 4)
		}
		check(t, errors.Join(fill(guest+"/a", 900), os.Remove(e.Source+"/a")))
		s.sync()
		wantUsed(t, "after the host has deleted it", guest, 0, 4)

		f := open(t, guest+"/set aside", os.O_CREATE|os.O_RDWR)
		check(t, unix.Fallocate(int(f.Fd()), 0, 0, int64(1024-used(t, guest)+4)<<10))
		must(f.WriteAt(make([]byte, 900<<10), 0))(t)
	}
}

func TestAFileCountsUntilItsBlocksAreFree(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	guest := s.share(Export{Source: host, Budget: oneMiB})
	elsewhere := s.share(Export{Source: host, ReadOnly: true})
	for name, hold := range map[string]func() (release func() error){
		"open":                   func() func() error { return open(t, guest+"/f", os.O_RDONLY).Close },
		"open in another export": func() func() error { return open(t, elsewhere+"/f", os.O_RDONLY).Close },
		"linked": func() func() error {
			check(t, os.Link(guest+"/f", guest+"/link"))
			return func() error { return os.Remove(guest + "/link") }
		},
	} {
		check(t, fill(guest+"/f", 600))
		release := hold()
		check(t, os.Remove(guest+"/f"))
		wantUsed(t, name, guest, 600, 608)
		wantErr(t, name, fill(guest+"/g", 600), unix.ENOSPC)
		check(t, errors.Join(release(), os.Remove(guest+"/g")))
		eventually(t, "the room of the file that was "+name+" is free", func() bool { return used(t, guest) == 0 })
	}
	nameless := open(t, guest, unix.O_TMPFILE|os.O_RDWR)
	must(nameless.Write(make([]byte, 600<<10)))(t)
	check(t, errors.Join(unix.Linkat(int(nameless.Fd()), "", unix.AT_FDCWD, guest+"/f", unix.AT_EMPTY_PATH), nameless.Close()))
	wantUsed(t, "a file that got its name late", guest, 600, 608)
}

func TestTheFilesOfOthersGiveNoRoom(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, as(0, 0, nil, host, "for f in removed emptied punched; do head -c 2M /dev/zero >$f; done; truncate -s 8M sparse"))
	guest := s.share(Export{Source: host, Budget: oneMiB})
	check(t, fill(guest+"/own", 600))
	check(t, as(0, 0, nil, guest, "rm removed; : >emptied; fallocate --punch-hole -l 2M punched"))
	wantUsed(t, "afterwards", guest, 600, 608)
	for _, name := range []string{"new", "emptied", "punched", "sparse"} {
		_, err := open(t, guest+"/"+name, os.O_CREATE|os.O_WRONLY).Write(make([]byte, 600<<10))
		wantErr(t, "a write to the file that is "+name, err, unix.ENOSPC)
	}
}

func TestRoomThatIsSetAsideFarPastTheEndCounts(t *testing.T) {
	host := tmpfs(t)
	f := open(t, startSandbox(t, "").share(Export{Source: host, Budget: oneMiB})+"/f", os.O_CREATE|os.O_RDWR)
	for _, offset := range []int64{1 << 40, 1<<61 - 4096, 1 << 62} {
		wantErr(t, fmt.Sprint("at ", offset), unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, 2*budgetSize), unix.ENOSPC)
	}
	equal(t, "blocks on the host", stat(t, host+"/f").Blocks, 0)
}

func TestCopyUpsCount(t *testing.T) {
	lower := folder(t)
	check(t, as(0, 0, nil, lower, "mkdir -p a/b; head -c 600K /dev/zero | tee a/b/f >g; ln g h; ln g i"))
	for name, change := range map[string]func(d *double, dir uint64, name string) error{
		"open": func(d *double, dir uint64, name string) error {
			return d.try(fuse.OpOpen, d.lookup(dir, name), encode(fuse.OpenIn{Flags: unix.O_WRONLY}))
		},
		"utimes": func(d *double, dir uint64, name string) error {
			return d.try(fuse.OpSetattr, d.lookup(dir, name), encode(fuse.SetattrIn{Valid: fuse.SetMtime}))
		},
		"setxattr": func(d *double, dir uint64, name string) error { return d.setxattr(d.lookup(dir, name), "user.a", nil) },
		"link": func(d *double, dir uint64, name string) error {
			return d.try(fuse.OpLink, dir, encode(d.lookup(dir, name)), cstring(name+"2"))
		},
		"rename with no lookup": func(d *double, dir uint64, name string) error {
			return d.try(fuse.OpRename, dir, encode(dir), cstring(name), cstring(name+"2"))
		},
		"exchange with no lookup": func(d *double, dir uint64, name string) error {
			d.ok(fuse.OpSymlink, dir, cstring(name+"2"), cstring("x"))
			return d.try(fuse.OpRename2, dir, encode(fuse.RenameIn{NewDir: dir, Flags: unix.RENAME_EXCHANGE}), cstring(name+"2"), cstring(name))
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDouble(t, "", layerOn(overlayOn(t, lower)))
			check(t, change(d, root, "h"))
			wantErr(t, "another link of that file", change(d, root, "i"), unix.ENOSPC)
			wantErr(t, "another file", change(d, d.lookup(d.lookup(root, "a"), "b"), "f"), unix.ENOSPC)
		})
	}
}

func TestASecondStartPaysForWhatTheFirstLeft(t *testing.T) {
	lower, upper := folder(t), folder(t)+`/odd, name`
	check(t, errors.Join(os.Mkdir(upper, 0o755), as(0, 0, nil, lower, "mkdir -p a/b; head -c 200K /dev/zero | tee a/b/f >gone")))
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, strings.ReplaceAll(upper, ",", `\,`), folder(t))
	e := layerOn(mountAt(t, folder(t), "overlay", options))
	first := startSandbox(t, "").share(e)
	check(t, as(0, 0, nil, first, "touch a/b/f; rm gone; mkdir -p x/y/z x/w; head -c 400K /dev/zero >x/y/z/f; ln x/y/z/f x/w/l; : >x/e"))
	left := used(t, first)
	wantUsed(t, "after the first start", first, 600, 660)

	second := startSandbox(t, "").share(e)
	wantUsed(t, "at the second start", second, left, left+16) // Overlayfs's own attributes may take a block.
	wantErr(t, "more", fill(second+"/more", 600), unix.ENOSPC)
	check(t, as(0, 0, nil, second, "touch a/b/f; rm -r x a more"))
	eventually(t, "the room is free", func() bool { return used(t, second) <= 8 })
}

func TestALayerHasAMountPointThatTheHostLacks(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	guest := s.share(layerOn(host))
	put(t, mountAt(t, guest+"/.csbx", "tmpfs", "")+"/inside", "mounted")
	equal(t, "names on the host", len(must(os.ReadDir(host))(t)), 0)
	put(t, host+"/.csbx", "the host's")
	s.sync()
	equal(t, "names in the guest", len(must(os.ReadDir(guest))(t)), 0)
	equal(t, "the mount", get(t, guest+"/.csbx/inside"), "mounted")
}

func TestACheckpointKeepsTheAccounts(t *testing.T) {
	for name, source := range map[string]func() string{"overlay": func() string { return overlayOn(t, folder(t)) }, "copy": func() string { return folder(t) }} {
		s := startSandbox(t, "")
		exports := []Export{layerOn(source()), {Source: folder(t), Path: "/w", Name: "w", Budget: oneMiB}}
		guests := []string{s.share(exports[0]), s.share(exports[1])}
		var held []*os.File
		for i, guest := range guests {
			check(t, errors.Join(fill(guest+"/f", 600), fill(guest+"/gone", 200)))
			held = append(held, open(t, guest+"/gone", os.O_RDONLY))
			if check(t, os.Remove(guest+"/gone")); name == "copy" {
				exports[i].Source = copyOf(t, exports[i].Source)
			}
		}
		check(t, s.moveTo(must(s.save())(t), exports))
		for i, guest := range guests {
			wantUsed(t, "restored", guest, 800, 808)
			check(t, errors.Join(held[i].Close(), os.Remove(guest+"/f")))
			wantUsed(t, "after deleting", guest, 0, 4)
		}
	}
}

func TestFlushReportsLostWriteBack(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, open(t, host+"/f", os.O_RDWR|os.O_CREATE).Truncate(4096))
	f := open(t, s.share(Export{Source: host, Budget: &Budget{Bytes: 1}})+"/f", os.O_RDWR)
	mapped := must(unix.Mmap(int(f.Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	defer func() { check(t, unix.Munmap(mapped)) }()
	must(open(t, "/dev/zero", os.O_RDONLY).Read(mapped))(t)
	wantText(t, s.ask("flush"), "no space")
}

func TestAMappingThatIsKeptReachesTheHostAndIsPaidForOnce(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	f := open(t, s.share(Export{Source: host, Budget: &Budget{Bytes: 4 * 4096}})+"/f", os.O_RDWR|os.O_CREATE)
	check(t, f.Truncate(4096))
	mapped := must(unix.Mmap(int(f.Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	defer func() { check(t, unix.Munmap(mapped)) }()
	// The kernel stores, since a page fault in this process could stop its other threads.
	source := open(t, "/dev/urandom", os.O_RDONLY)
	for range 4 {
		must(source.Read(mapped))(t)
		eventually(t, "the host has the page", func() bool { return get(t, host+"/f") == string(mapped) })
	}
}

func TestRate(t *testing.T) {
	const step = 2000
	guest := startSandbox(t, "").share(Export{Source: folder(t), Budget: &Budget{BytesPerSecond: 20 * step}})
	f := open(t, guest+"/f", os.O_CREATE|os.O_RDWR)
	for name, write := range map[string]func([]byte) error{
		"data":               func(b []byte) error { _, err := f.Write(b); return err },
		"the same attribute": func(b []byte) error { return unix.Fsetxattr(int(f.Fd()), "user.a", b, 0) },
	} {
		start := time.Now()
		for range 10 {
			check(t, write(make([]byte, step)))
		}
		// A lower bound, which a slow machine cannot break.
		if took := time.Since(start); took < 390*time.Millisecond {
			t.Errorf("%s: half a second's worth took %v", name, took)
		}
	}
}

func TestIOPS(t *testing.T) {
	guest := startSandbox(t, "").share(Export{Source: tmpfs(t), Budget: &Budget{IOPS: 100}})
	f := open(t, guest+"/f", os.O_CREATE|os.O_RDWR)
	for name, operation := range map[string]func(i int64) error{
		"mkdir":           func(i int64) error { return os.Mkdir(fmt.Sprint(guest, "/", i), 0o755) },
		"fsync":           func(int64) error { return f.Sync() },
		"scattered write": func(i int64) error { _, err := f.WriteAt([]byte{1}, (i+1)<<16); return err },
	} {
		start := time.Now()
		for i := range int64(30) {
			check(t, operation(i))
		}
		if took := time.Since(start); took < 190*time.Millisecond {
			t.Errorf("%s: 0.3 seconds' worth took %v", name, took)
		}
	}
}
