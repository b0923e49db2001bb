package fileserver

import (
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// saved is a guest's table, and a server that could take it.
type saved struct {
	table *os.File
	next  *host
}

// save detaches the guest. From then on the test must start no program, which
// would wait to close the guest's files.
func (s *sandbox) save() (saved, error) {
	t := s.t
	to := saved{open(t, folder(t)+"/table", os.O_RDWR|os.O_CREATE), startDetachedHost(t, "")}
	t.Cleanup(to.next.kill)
	check(t, s.ask("detach"))
	return to, s.client.Save(t.Context(), "container", to.table)
}

func (h *host) kill() {
	check(h.t, unix.Kill(h.server.process.PID(), unix.SIGKILL))
	_, h.server = h.server.Wait(), nil
}

// attach joins the guest to a server.
func (s *sandbox) attach(h *host) {
	address := &net.UnixAddr{Net: "unix", Name: folder(s.t) + "/s"}
	listener := must(net.ListenUnix("unix", address))(s.t)
	defer listener.Close()
	attached := make(chan error, 1)
	go func() { attached <- s.ask("attach", address.Name) }()
	conn := must(listener.AcceptUnix())(s.t)
	stream := must(conn.File())(s.t)
	check(s.t, errors.Join(h.server.Attach(stream), stream.Close(), conn.Close(), <-attached))
}

// moveTo gives the guest the next server, with these exports.
func (s *sandbox) moveTo(to saved, exports []Export, mountPoints ...string) error {
	t := s.t
	s.kill()
	s.host = to.next
	must(to.table.Seek(0, io.SeekStart))(t)
	check(t, s.client.Expect(t.Context(), to.table))
	for _, e := range exports {
		s.add(e)
	}
	err := s.client.Restore(t.Context(), mountPoints)
	if s.attach(s.host); err != nil {
		return err
	}
	return s.client.Conclude(t.Context())
}

func copyOf(t *testing.T, dir string) string {
	to := folder(t)
	check(t, exec.Command("cp", "-a", dir+"/.", to).Run())
	return to
}

// eachExport runs f on each kind of export, with the same files in it.
func eachExport(t *testing.T, f func(t *testing.T, s *sandbox, e Export, guestDir string)) {
	for name, e := range map[string]Export{"bind": {}, "root": {Root: true}, "overlay": {Root: true, ReadOnly: true}} {
		t.Run(name, func(t *testing.T) {
			e.Source, e.Path, e.Name = folder(t), "/w", "w"
			check(t, os.MkdirAll(e.Source+"/dir/point", 0o755))
			for _, name := range []string{"dir/open", "dir/changed", "dir/removed", "\xff"} {
				put(t, e.Source+"/"+name, "old")
			}
			check(t, errors.Join(os.Symlink("old", e.Source+"/link"), os.Link(e.Source+"/dir/open", e.Source+"/same")))
			s := startSandbox(t, "")
			m := s.add(e)
			guestDir := s.mount(m)
			if e.ReadOnly {
				guestDir = overlayOn(t, guestDir)
				check(t, s.ask("overlay", "1", guestDir))
			}
			f(t, s, e, guestDir)
		})
	}
}

// look reads all that eachExport has made, and one name that it has not.
func look(t *testing.T, dir string) string {
	var seen []string
	for _, name := range []string{"dir/changed", "dir/removed", "dir/new", "same", "\xff"} {
		content, _ := os.ReadFile(dir + "/" + name)
		seen = append(seen, string(content))
	}
	for _, entry := range must(os.ReadDir(dir + "/dir"))(t) {
		seen = append(seen, entry.Name())
	}
	return strings.Join(append(seen, must(os.Readlink(dir+"/link"))(t)), ",")
}

const (
	asMade    = "old,old,,old,old,changed,open,point,removed,old"
	asChanged = "new,,new,old,old,changed,new,open,point,new"
)

func change(t *testing.T, dir string) {
	put(t, dir+"/dir/changed", "new")
	put(t, dir+"/dir/new", "new")
	check(t, errors.Join(os.Remove(dir+"/dir/removed"), os.Remove(dir+"/link"), os.Symlink("new", dir+"/link")))
}

func TestARestoredGuestSeesTheFilesOfItsNewServer(t *testing.T) {
	eachExport(t, func(t *testing.T, s *sandbox, e Export, guestDir string) {
		equal(t, "before", look(t, guestDir), asMade)
		held := open(t, guestDir+"/dir/open", os.O_RDONLY)
		e.Source = copyOf(t, e.Source)
		to := must(s.save())(t)
		change(t, e.Source)
		check(t, s.moveTo(to, []Export{e}))
		equal(t, "after", look(t, guestDir), asChanged)
		equal(t, "the open file", string(must(io.ReadAll(held))(t)), "old")
		put(t, e.Source+"/same", "OLD")
		s.sync()
		equal(t, "a later change, by another link", get(t, guestDir+"/dir/open"), "OLD")
	})
}

func TestAGuestThatGoesOnHearsOfWhatChangedMeanwhile(t *testing.T) {
	eachExport(t, func(t *testing.T, s *sandbox, e Export, guestDir string) {
		equal(t, "before", look(t, guestDir), asMade)
		must(s.save())(t)
		change(t, e.Source)
		s.attach(s.host)
		equal(t, "after", look(t, guestDir), asChanged)
	})
}

// The server must not have acted on the change, or its table would say that the guest knows.
func TestAChangeWhileDetachedReachesAClone(t *testing.T) {
	eachExport(t, func(t *testing.T, s *sandbox, e Export, guestDir string) {
		equal(t, "before", look(t, guestDir), asMade)
		to := must(s.save())(t)
		change(t, e.Source)
		for range 20 {
			check(t, to.table.Truncate(0))
			must(to.table.Seek(0, io.SeekStart))(t)
			check(t, s.client.Save(t.Context(), "container", to.table))
		}
		check(t, s.moveTo(to, []Export{e}))
		equal(t, "after", look(t, guestDir), asChanged)
	})
}

func TestAFileThatHasChangedUnderADescriptorIsRefused(t *testing.T) {
	for want, spoil := range map[string]func(path string) error{
		`"/w/dir/open" has changed`: func(path string) error { return os.WriteFile(path, []byte("new"), 0) },
		`"/w/dir/open" is missing`:  os.Remove,
	} {
		eachExport(t, func(t *testing.T, s *sandbox, e Export, guestDir string) {
			must(io.ReadAll(open(t, guestDir+"/dir/open", os.O_RDONLY)))(t)
			to := must(s.save())(t)
			check(t, spoil(e.Source+"/dir/open"))
			wantText(t, s.moveTo(to, []Export{e}), want)
		})
	}
}

func TestAMissingMountPointIsMadeAgain(t *testing.T) {
	eachExport(t, func(t *testing.T, s *sandbox, e Export, guestDir string) {
		put(t, mountAt(t, guestDir+"/dir/point", "tmpfs", "")+"/inside", "mounted")
		to := must(s.save())(t)
		check(t, os.RemoveAll(e.Source+"/dir"))
		if err := s.moveTo(to, []Export{e}, "/w/dir/point"); e.ReadOnly {
			wantText(t, err, `the mount point "/w/dir" is not there`)
		} else if check(t, err); get(t, guestDir+"/dir/point/inside") != "mounted" {
			t.Error("the mount is gone")
		}
	})
}

func TestRemovedFilesAreSavedUpToALimit(t *testing.T) {
	s, e := startSandbox(t, ""), Export{Source: folder(t), Path: "/w", Name: "w"}
	guestDir := s.share(e)
	file := open(t, guestDir+"/gone", os.O_RDWR|os.O_CREATE)
	check(t, errors.Join(os.Remove(guestDir+"/gone"), file.Truncate(17<<20)))
	_, err := s.save()
	wantText(t, err, "over 16 MiB of files open that have been removed")
	s.attach(s.host)
	check(t, file.Truncate(0))
	must(file.WriteString("kept"))(t)
	check(t, s.moveTo(must(s.save())(t), []Export{e}))
	must(file.WriteString(" too"))(t)
	check(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	equal(t, "its content", string(must(io.ReadAll(io.NewSectionReader(file, 0, 100)))(t)), "kept too")
	equal(t, "names on the host", len(must(os.ReadDir(e.Source))(t)), 0)
}

// As when a package is upgraded under a running program.
func TestARemovedFileOfALowerLayerIsSaved(t *testing.T) {
	s, lower := startSandbox(t, ""), folder(t)
	put(t, lower+"/library", "old")
	e := Export{Source: overlayOn(t, lower), Path: "/", Name: "root", Root: true}
	guest := s.share(e)
	held := open(t, guest+"/library", os.O_RDONLY)
	check(t, os.Remove(guest+"/library"))
	check(t, s.moveTo(must(s.save())(t), []Export{e}))
	equal(t, "its content", string(must(io.ReadAll(held))(t)), "old")
}

func TestOnlyALockThatIsHeldKeepsAGuestFromBeingSaved(t *testing.T) {
	s, e := startSandbox(t, ""), Export{Source: folder(t), Path: "/w", Name: "w"}
	fd := open(t, s.share(e)+"/locked", os.O_RDWR|os.O_CREATE).Fd()
	for _, set := range []func(held bool) error{
		func(held bool) error {
			return unix.Flock(int(fd), map[bool]int{true: unix.LOCK_EX, false: unix.LOCK_UN}[held])
		},
		func(held bool) error {
			return unix.FcntlFlock(fd, unix.F_SETLK, &unix.Flock_t{Type: map[bool]int16{true: unix.F_WRLCK, false: unix.F_UNLCK}[held]})
		},
	} {
		for _, held := range []bool{true, false} {
			check(t, set(held))
			if _, err := s.save(); held != (err != nil) || held && !strings.Contains(err.Error(), `a lock on "/w/locked"`) {
				t.Errorf("with the lock held (%t), got %v", held, err)
			}
			s.attach(s.host)
		}
	}
}

func TestLocksInTheRootAreTakenAgain(t *testing.T) {
	for _, taken := range []bool{false, true} {
		s, e := startSandbox(t, ""), Export{Source: folder(t), Path: "/", Name: "root", Root: true}
		guest := s.share(e)
		check(t, flock(open(t, guest+"/whole", os.O_RDONLY|os.O_CREATE), unix.LOCK_EX))
		check(t, lockRange(open(t, guest+"/range", os.O_RDWR|os.O_CREATE), unix.F_OFD_SETLK, unix.F_WRLCK, 5, 1))
		e.Source = copyOf(t, e.Source)
		whole, ranged := open(t, e.Source+"/whole", os.O_RDONLY), open(t, e.Source+"/range", os.O_RDWR)
		if taken {
			check(t, flock(whole, unix.LOCK_SH))
			wantText(t, s.moveTo(must(s.save())(t), []Export{e}), `a lock on "/whole"`)
			continue
		}
		check(t, s.moveTo(must(s.save())(t), []Export{e}))
		wantErr(t, "flock", flock(whole, unix.LOCK_SH|unix.LOCK_NB), unix.EAGAIN)
		wantErr(t, "the range", lockRange(ranged, unix.F_SETLK, unix.F_RDLCK, 5, 1), unix.EAGAIN)
		check(t, lockRange(ranged, unix.F_SETLK, unix.F_WRLCK, 6, 1))
	}
}
