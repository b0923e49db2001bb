package fileserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

func TestExportsAreSharedAndCounted(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	first := s.add(Export{Owner: "a", Source: host})
	equal(t, "the same source again", s.add(Export{Owner: "b", Source: host}).Mount, first.Mount)
	for _, e := range []Export{{ReadOnly: true}, {Recursive: true}, {Root: true}, {Budget: &Budget{Bytes: 1}}} {
		e.Owner, e.Source = "c", host
		if s.add(e).ID == first.ID {
			t.Errorf("%+v shares an export with other settings", e)
		}
	}
	guest := s.mount(first)
	s.mount(first)
	check(t, errors.Join(s.ask("unmount", fmt.Sprint(first.ID)), s.client.Release(t.Context(), "a")))
	put(t, guest+"/f", "one owner is left")
	check(t, s.client.Release(t.Context(), "b"))
	check(t, s.client.Release(t.Context(), "c"))
	wantErr(t, "after the last release", os.Mkdir(guest+"/d", 0o755), unix.ESTALE)
	check(t, s.ask("flush"))
}

func TestRemountDropsLocks(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	m := s.add(Export{Source: host})
	check(t, flock(open(t, s.mount(m)+"/l", os.O_CREATE), unix.LOCK_EX))
	check(t, s.ask("unmount", fmt.Sprint(m.ID)))
	check(t, flock(open(t, s.mount(m)+"/l", os.O_RDONLY), unix.LOCK_EX|unix.LOCK_NB))
}

func TestSeal(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	m := s.add(Export{Source: host, Root: true})
	guest, other := s.mount(m), s.share(Export{Owner: "other", Source: host, Root: true})
	f := open(t, guest+"/f", os.O_CREATE|os.O_WRONLY)
	must(f.WriteString("before"))(t)
	check(t, s.client.Seal(t.Context(), m))

	_, err := f.WriteString("after")
	wantErr(t, "write", err, unix.EROFS)
	wantErr(t, "mkdir", os.Mkdir(guest+"/d", 0o755), unix.EROFS)
	wantErr(t, "the host mount", unix.Mkdirat(s.client.trees[m.ID], "d", 0o755), unix.EROFS)
	equal(t, "contents", get(t, guest+"/f"), "before")
	put(t, other+"/g", "another container's root stays writable")
}

func TestBadExports(t *testing.T) {
	h, dir := startHost(t, ""), folder(t)
	check(t, unix.Mknod(dir+"/device", unix.S_IFCHR, 0))
	for want, e := range map[string]Export{
		"no such file":       {Source: dir + "/missing"},
		"host device":        {Source: dir + "/device"},
		"cannot be negative": {Source: dir, Budget: &Budget{Bytes: -1}},
	} {
		if _, err := h.client.Add(t.Context(), e); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), e.Source) {
			t.Errorf("got %v, want the source and %q", err, want)
		}
	}
	if h.client.Seal(t.Context(), Shared{Mount: fileshare.Mount{ID: 99}}) == nil {
		t.Error("sealed an export that does not exist")
	}
}

func TestClientGivesUpOnAStoppedServer(t *testing.T) {
	h := startHost(t, "")
	h.add(Export{Source: folder(t)})
	h.whileStopped(func() {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		wantErr(t, "Release", h.client.Release(ctx, "container"), context.DeadlineExceeded)
	})
}

func TestServerDeathReachesBothSides(t *testing.T) {
	s, _, guest := shared(t)
	put(t, guest+"/f", "alive")
	server := s.server
	s.server = nil
	check(t, unix.Kill(server.process.PID(), unix.SIGKILL))
	wantText(t, server.Wait(), "killed")
	check(t, s.ask("wait"))
	if os.WriteFile(guest+"/f", nil, 0) == nil || s.ask("flush") == nil || s.ask("sync") == nil {
		t.Error("something succeeded with no server")
	}
}

func TestBudget(t *testing.T) {
	const budget = 1 << 20
	for name, spend := range map[string]func(f *os.File, dir string, i int64) error{
		"writes": func(f *os.File, _ string, _ int64) error { _, err := f.Write(make([]byte, 8192)); return err },
		"sparse": func(f *os.File, _ string, i int64) error { _, err := f.WriteAt([]byte{1}, i*8192); return err },
		"growth": func(f *os.File, _ string, i int64) error { return f.Truncate(i * 8192) },
		"fallocate": func(f *os.File, _ string, i int64) error {
			return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 8192)
		},
		"xattrs": func(f *os.File, _ string, _ int64) error {
			return unix.Fsetxattr(int(f.Fd()), "user.a", make([]byte, 1024), 0)
		},
		"inodes": func(_ *os.File, dir string, i int64) error { return os.Symlink("x", fmt.Sprint(dir, "/", i)) },
	} {
		t.Run(name, func(t *testing.T) {
			s := startSandbox(t, "")
			m := s.add(Export{Source: folder(t), Budget: &Budget{Bytes: budget}})
			guest := s.mount(m)
			f := open(t, guest+"/f", os.O_CREATE|os.O_RDWR)
			var count int64
			var err error
			for ; err == nil && count <= budget/4096; count++ {
				err = spend(f, guest, count)
			}
			wantErr(t, "past the budget", err, unix.ENOSPC)
			if count < budget/8192-1 {
				t.Errorf("refused after only %d steps", count)
			}
			s.sync()
			eventually(t, "the agent hears of it", func() bool { return s.ask("refused", fmt.Sprint(m.ID)) == nil })

			text := make([]byte, 8192)
			same := s.share(Export{Source: folder(t), Budget: &Budget{Bytes: budget}})
			wantErr(t, "the owner's other export", os.WriteFile(same+"/f", text, 0o644), unix.ENOSPC)
			other := s.share(Export{Owner: "other", Source: folder(t), Budget: &Budget{Bytes: budget}})
			check(t, os.WriteFile(other+"/f", text, 0o644))
		})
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
	s := startSandbox(t, "")
	guest := s.share(Export{Source: folder(t), Budget: &Budget{BytesPerSecond: 1 << 20}})
	start := time.Now()
	put(t, guest+"/f", strings.Repeat("x", 1<<19))
	// A lower bound, which a slow machine cannot break.
	if took := time.Since(start); took < 390*time.Millisecond {
		t.Errorf("half a second's worth took %v", took)
	}
}
