package fileserver

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// snapshot reads a whole tree, and so fills a guest's caches.
func snapshot(t testing.TB, root string) string {
	t.Helper()
	var b strings.Builder
	check(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		st := stat(t, path)
		fmt.Fprintf(&b, "%s %o %d:%d", strings.TrimPrefix(path, root), st.Mode, st.Uid, st.Gid)
		switch st.Mode & unix.S_IFMT {
		case unix.S_IFREG:
			fmt.Fprintf(&b, " links=%d size=%d %q", st.Nlink, st.Size, get(t, path))
		case unix.S_IFLNK:
			b.WriteString(" -> " + must(os.Readlink(path))(t))
		}
		b.WriteByte('\n')
		return nil
	}))
	return b.String()
}

func TestHostChangesShow(t *testing.T) {
	steps := []string{
		"mkdir -p d/e; echo one >d/f; ln -s f d/l",
		"echo two >d/f",
		"echo more >>d/f",
		"chmod 600 d/f; chown 5:6 d/e",
		"echo new >d/absent",
		"ln d/f d/e/link; echo linked >d/e/link",
		"echo swap >tmp; mv tmp d/f",
		"ln -sfn e d/l",
		"mv d moved; echo after >moved/e/link",
		"rm -r moved; mkdir -p d/e; echo again >d/f",
	}
	for name, limits := range map[string]string{"watched": "", "two watches": `"Watches":2`, "no inotify": `"Watches":0`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachKind(t, limits, func(t *testing.T, s *sandbox, host, guest string) {
				for _, step := range steps {
					_, _ = os.Lstat(guest + "/d/absent")
					check(t, as(0, 0, nil, host, step))
					s.sync()
					equal(t, step, snapshot(t, guest), snapshot(t, host))
				}
			})
		})
	}
}

func TestHostChangesShowWithoutSync(t *testing.T) {
	for _, limits := range []string{"", `"Watches":0`} {
		eachKind(t, limits, func(t *testing.T, _ *sandbox, host, guest string) {
			put(t, host+"/log", "one")
			f := open(t, guest+"/log", os.O_RDONLY)
			read := func() string { return string(must(io.ReadAll(io.NewSectionReader(f, 0, 99)))(t)) }
			equal(t, "at first", read(), "one")
			must(open(t, host+"/log", os.O_WRONLY|os.O_APPEND).WriteString(" two"))(t)
			eventually(t, "the append shows", func() bool { return read() == "one two" })
			must(open(t, host+"/log", os.O_WRONLY).WriteString("ONE"))(t)
			eventually(t, "the overwrite shows", func() bool { return read() == "ONE two" })
		})
	}
}

func TestWritesThroughOtherPaths(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, os.Mkdir(host+"/shared", 0o755))
	for _, name := range []string{"/single", "/shared/early", "/shared/late"} {
		put(t, host+name, "old")
	}
	check(t, os.Link(host+"/shared/early", host+"/early"))
	guest, single := s.share(Export{Source: host + "/shared"}), s.share(Export{Source: host + "/single"})
	whole := s.share(Export{Source: host})
	equal(t, "before", get(t, single)+get(t, guest+"/early")+get(t, guest+"/late"), "oldoldold")

	check(t, os.Link(host+"/shared/late", host+"/late"))
	for _, name := range []string{"/single", "/early", "/late"} {
		put(t, host+name, "new")
	}
	s.sync()
	equal(t, "after", get(t, single)+get(t, guest+"/early")+get(t, guest+"/late"), "newnewnew")

	put(t, whole+"/single", "via another export")
	s.sync()
	equal(t, "the single file", get(t, single), "via another export")
	put(t, single, "back")
	equal(t, "on the host", get(t, host+"/single"), "back")
}

func TestHostMappingShowsOnceClosed(t *testing.T) {
	s, host, guest := shared(t)
	put(t, host+"/f", "old")
	f := open(t, host+"/f", os.O_RDWR)
	mapped := must(unix.Mmap(int(f.Fd()), 0, 3, unix.PROT_WRITE, unix.MAP_SHARED))(t)
	copy(mapped, "mid")
	equal(t, "first", get(t, guest+"/f"), "mid")
	copy(mapped, "new")
	check(t, errors.Join(unix.Munmap(mapped), f.Close()))
	s.sync()
	equal(t, "second", get(t, guest+"/f"), "new")
}

func TestOpenFilesFollowHostRenames(t *testing.T) {
	eachKind(t, `"CachedDescriptors":8`, func(t *testing.T, s *sandbox, host, guest string) {
		check(t, as(0, 0, nil, host, "mkdir -p a/b; echo text >a/b/f; for i in $(seq 20); do mkdir $i; done"))
		check(t, unix.Access(guest+"/a/b/f", unix.R_OK))
		dir := must(unix.Open(guest+"/a/b", unix.O_PATH|unix.O_CLOEXEC, 0))(t)
		defer unix.Close(dir)
		must(os.ReadDir(guest))(t) // pushes its descriptor out of the cache
		check(t, os.Rename(host+"/a", host+"/z"))
		s.sync()
		equal(t, "contents", get(t, fmt.Sprintf("/proc/self/fd/%d/f", dir)), "text\n")
	})
}

func TestOwnWritesKeepTheCacheUnlessTheHostWritesToo(t *testing.T) {
	eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
		const pages = 16
		text := strings.Repeat("x", pages*4096)
		cached := func() int {
			s.sync()
			mapped := must(unix.Mmap(int(open(t, guest+"/g", os.O_RDONLY).Fd()), 0, len(text), unix.PROT_READ, unix.MAP_SHARED))(t)
			defer func() { check(t, unix.Munmap(mapped)) }()
			return cachedPages(t, mapped)
		}
		put(t, guest+"/f", text)
		f := open(t, guest+"/f", os.O_RDWR)
		must(f.WriteAt(make([]byte, 4096), 0))(t)
		check(t, errors.Join(f.Close(), os.Chmod(guest+"/f", 0o600), os.Rename(guest+"/f", guest+"/g")))
		equal(t, "cached pages", cached(), pages)

		// From now on, any write of the guest's could hide one of the host's.
		must(open(t, host+"/g", os.O_WRONLY).WriteString("host"))(t)
		s.sync()
		put(t, guest+"/g", text)
		equal(t, "cached pages of a file that both write", cached(), 0)
	})
}

func TestConcurrentHostWriteIsNotMissed(t *testing.T) {
	for _, kind := range []string{"folder", "single file"} {
		t.Run(kind, func(t *testing.T) {
			s, host, guest := shared(t)
			put(t, host+"/f", strings.Repeat("0", 8192))
			path := guest + "/f"
			if kind == "single file" {
				path = s.share(Export{Source: host + "/f"})
			}
			inside, outside := open(t, path, os.O_RDWR), open(t, host+"/f", os.O_RDWR)
			// The server must have seen one write of the host's: see docs/internals/file-server.md.
			must(outside.WriteString("host"))(t)
			s.sync()
			got := make([]byte, 4)
			for i := range rounds(100) {
				want := fmt.Sprintf("%04d", i)
				var writer sync.WaitGroup
				writer.Go(func() {
					for range 4 {
						if _, err := inside.WriteAt([]byte("guest"), 4096); err != nil {
							t.Error(err)
						}
					}
				})
				must(inside.ReadAt(got, 0))(t)
				must(outside.WriteAt([]byte(want), 0))(t)
				writer.Wait()
				s.sync()
				must(inside.ReadAt(got, 0))(t)
				equal(t, "the host's bytes", string(got), want)
			}
		})
	}
}

func TestEventOverflow(t *testing.T) {
	queue := must(strconv.Atoi(strings.TrimSpace(get(t, "/proc/sys/fs/inotify/max_queued_events"))))(t)
	if queue > 1<<18 {
		t.Skipf("this host queues %d events", queue)
	}
	s, host := startSandbox(t, ""), tmpfs(t)
	guest := s.share(Export{Source: host})
	check(t, as(0, 0, nil, host, "touch a b; echo old >f; touch gone"))
	s.sync()
	snapshot(t, guest)
	wantErr(t, "before", unix.Access(guest+"/new", 0), unix.ENOENT)

	s.whileStopped(func() {
		for range queue {
			check(t, errors.Join(os.Chmod(host+"/a", 0o644), os.Chmod(host+"/b", 0o644)))
		}
		check(t, as(0, 0, nil, host, "echo new >f; touch new; rm gone"))
	})
	s.sync()
	check(t, unix.Access(guest+"/new", 0))
	wantErr(t, "the removed file", unix.Access(guest+"/gone", 0), unix.ENOENT)
	equal(t, "the tree", snapshot(t, guest), snapshot(t, host))
}

func cachedPages(t *testing.T, mapped []byte) (count int) {
	resident := make([]byte, len(mapped)/4096)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(len(mapped)), uintptr(unsafe.Pointer(&resident[0])))
	equal(t, "mincore", errno, 0)
	for _, page := range resident {
		count += int(page & 1)
	}
	return count
}

func TestAWarmSystemDirectoryNeedsNoServer(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, as(0, 0, nil, host, "mkdir -p usr/lib; echo text >usr/lib/f; ln -s usr/lib lib"))
	guest := s.share(Export{Source: host, Root: true})
	// As another user, for whom ACLs would be fetched.
	use := func() error { return as(999, 999, nil, guest, "read line <lib/f; [ ! -e lib/absent ]") }
	// Reading makes the kernel fetch access times once more.
	check(t, errors.Join(use(), use()))

	s.whileStopped(func() {
		result := make(chan error, 1)
		go func() { result <- use() }()
		select {
		case err := <-result:
			check(t, err)
		case <-time.After(testDeadline):
			t.Error("the guest asked the server about what it should have cached")
		}
	})
}

func TestAFileHasOneCacheAfterAHostExchange(t *testing.T) {
	eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
		put(t, host+"/first", "other")
		put(t, host+"/second", "old")
		held := open(t, guest+"/second", os.O_RDONLY)
		read := func() string { return string(must(io.ReadAll(io.NewSectionReader(held, 0, 3)))(t)) }
		equal(t, "at first", read(), "old")
		check(t, unix.Renameat2(unix.AT_FDCWD, host+"/first", unix.AT_FDCWD, host+"/second", unix.RENAME_EXCHANGE))
		s.sync()
		// The host hears nothing of this write, so only a common cache can show it.
		mapped := must(unix.Mmap(int(open(t, guest+"/first", os.O_RDWR).Fd()), 0, 3, unix.PROT_WRITE, unix.MAP_SHARED))(t)
		copy(mapped, "new")
		equal(t, "through the old descriptor", read(), "new")
		check(t, unix.Munmap(mapped))
	})
}
