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
