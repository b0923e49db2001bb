package fileserver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const changeEvents = inotify.NameEvents | inotify.InodeEvents | unix.IN_DELETE_SELF

// watcher is an inotify instance.
type watcher struct {
	t    *testing.T
	file *os.File
	// paths has that of each watch, from the directory that they were given for.
	paths map[int32]string
	// unread has the events that have come and that nobody has awaited.
	unread map[string]uint32
}

func watch(t *testing.T, path string, mask uint32) *watcher { return watchAll(t, path, mask, "") }

func watchAll(t *testing.T, dir string, mask uint32, paths ...string) *watcher {
	t.Helper()
	fd := must(unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK))(t)
	w := &watcher{t: t, file: os.NewFile(uintptr(fd), "inotify"), paths: map[int32]string{}, unread: map[string]uint32{}}
	t.Cleanup(func() { _ = w.file.Close() })
	for _, path := range paths {
		w.paths[int32(must(unix.InotifyAddWatch(fd, filepath.Join(dir, path), mask))(t))] = path
	}
	return w
}

func (w *watcher) await(name string, mask uint32) {
	w.t.Helper()
	check(w.t, w.file.SetReadDeadline(time.Now().Add(testDeadline)))
	for buffer := make([]byte, 4096); w.unread[name]&mask != mask; {
		n, err := w.file.Read(buffer)
		if err != nil {
			w.t.Fatalf("no event %#x for %q, only %#x: %v", mask, name, w.unread[name], err)
		}
		for event := range inotify.Decode(buffer[:n]) {
			w.unread[event.Name] |= event.Mask
		}
	}
	delete(w.unread, name)
}

func TestAWatchOnAFolderWakes(t *testing.T) {
	const saved, folderMade = unix.IN_MODIFY | unix.IN_CLOSE_WRITE, unix.IN_CREATE | unix.IN_ISDIR
	for _, readOnly := range []bool{false, true} {
		s, host := startSandbox(t, ""), folder(t)
		check(t, as(0, 0, nil, host, "mkdir -p a/b/c; cd a/b/c; echo old >known; echo old >unknown; echo old >program; chmod +x program"))
		guest := s.share(Export{Source: host, ReadOnly: readOnly}) + "/a/b/c"
		host += "/a/b/c"
		w := watch(t, guest, changeEvents)
		get(t, guest+"/known")
		for _, step := range []struct {
			script, name string
			events       uint32
		}{
			{"echo more >>known", "known", saved},
			{"echo new >unknown", "unknown", saved},
			{"echo new >program", "program", saved},
			{"chmod 600 known", "known", unix.IN_ATTRIB},
			{"echo swapped >../tmp; mv ../tmp known", "known", unix.IN_MOVED_TO},
			{"echo made >made", "made", unix.IN_CREATE | saved},
			{"ln -s made link", "link", unix.IN_CREATE},
			{"mkdir folder", "folder", folderMade},
			{"mv folder moved", "moved", unix.IN_MOVED_TO | unix.IN_ISDIR},
			{"echo inside >moved/file; rm link", "link", unix.IN_DELETE},
			{"rm -r moved", "moved", unix.IN_DELETE | unix.IN_ISDIR},
		} {
			check(t, as(0, 0, nil, host, step.script))
			w.await(step.name, step.events)
			equal(t, step.script, snapshot(t, guest), snapshot(t, host))
		}
		if readOnly {
			wantErr(t, "access", unix.Access(guest+"/known", unix.W_OK), unix.EROFS)
		}
	}
}

func TestAWatchOnAFileWakes(t *testing.T) {
	s, host, guest := shared(t)
	check(t, as(0, 0, nil, host, "mkdir -p a/b gone; touch a/b/file single removed"))
	file, removed, gone := watch(t, guest+"/a/b/file", changeEvents), watch(t, guest+"/removed", changeEvents), watch(t, guest+"/gone", changeEvents)
	singlePath := s.share(Export{Source: host + "/single", ReadOnly: true})
	single := watch(t, singlePath, unix.IN_MODIFY)

	// The guest forgets the folders above a watched file, as when it lacks memory.
	config := must(unix.Fspick(unix.AT_FDCWD, fmt.Sprintf("/proc/%d/root/run/share/1", s.agent), unix.FSPICK_CLOEXEC))(t)
	check(t, unix.FsconfigReconfigure(config))
	check(t, unix.Close(config))
	s.sync()

	put(t, host+"/a/b/file", "edited")
	file.await("", unix.IN_MODIFY|unix.IN_CLOSE_WRITE)
	equal(t, "in place", get(t, guest+"/a/b/file"), "edited")
	check(t, as(0, 0, nil, host, "printf saved >a/tmp; mv a/tmp a/b/file; printf alone >single; rm removed; rmdir gone"))
	file.await("", unix.IN_DELETE_SELF)
	equal(t, "replaced", get(t, guest+"/a/b/file"), "saved")
	single.await("", unix.IN_MODIFY)
	equal(t, "a single file", get(t, singlePath), "alone")
	removed.await("", unix.IN_DELETE_SELF)
	gone.await("", unix.IN_DELETE_SELF)
}

func TestARemovalWakesThoughTheGuestHasMissedTheName(t *testing.T) {
	s, host, guest := shared(t)
	w := watch(t, guest, unix.IN_DELETE)
	whileStopped(t, s.agent, func() {
		put(t, host+"/brief", "")
		check(t, os.Remove(host+"/brief"))
		check(t, os.Mkdir(guest+"/own", 0o755)) // The server reads its events after this.
		wantErr(t, "the name", unix.Access(guest+"/brief", 0), unix.ENOENT)
	})
	w.await("brief", unix.IN_DELETE)
}

func TestAWatchWakesBelowALongPath(t *testing.T) {
	_, host, guest := shared(t)
	name := strings.Repeat("n", 250)
	descend := func(path string, makeFolder bool) string {
		for range 20 {
			if makeFolder {
				check(t, os.Mkdir(path+"/"+name, 0o755))
			}
			path = fmt.Sprint("/proc/self/fd/", open(t, path+"/"+name, os.O_RDONLY).Fd())
		}
		return path
	}
	host = descend(host, true)
	w := watch(t, descend(guest, false), unix.IN_CREATE)
	put(t, host+"/file", "")
	w.await("file", unix.IN_CREATE)
}

func TestWakingAWatcherLeavesTheHostAlone(t *testing.T) {
	s, host, guest := shared(t)
	check(t, as(0, 0, nil, host, "touch edited replaced removed"))
	inGuest := watch(t, guest, changeEvents)
	var onHost *watcher
	times := func() (all string) {
		for _, name := range []string{".", "edited", "replaced", "made", "folder"} {
			st := stat(t, host+"/"+name)
			all += fmt.Sprintln(name, st.Ino, st.Atim, st.Mtim, st.Ctim)
		}
		return all
	}
	var before string
	s.whileStopped(func() {
		check(t, as(0, 0, nil, host, "echo x >edited; chmod 600 edited; echo x >tmp; mv tmp replaced; echo x >made; mkdir folder; rm removed"))
		before, onHost = times(), watch(t, host, changeEvents|unix.IN_ACCESS)
	})
	inGuest.await("edited", unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_CLOSE_WRITE)
	inGuest.await("replaced", unix.IN_MOVED_TO)
	inGuest.await("made", unix.IN_CREATE|unix.IN_CLOSE_WRITE)
	inGuest.await("folder", unix.IN_CREATE)
	inGuest.await("removed", unix.IN_DELETE)
	equal(t, "the times", times(), before)
	check(t, os.Mkdir(host+"/last", 0o755))
	onHost.await("last", unix.IN_CREATE)
	equal(t, "the host's events", fmt.Sprint(onHost.unread), "map[]")
}

// Or a watcher that builds would be woken again by what it has built.
func TestTheGuestsOwnChangesComeOnce(t *testing.T) {
	_, host, guest := shared(t)
	w := watch(t, guest, changeEvents)
	f, g := guest+"/f", guest+"/g"
	for i, change := range []func() error{
		func() error { return os.WriteFile(f, []byte("made"), 0o644) },
		func() error { return os.WriteFile(f, []byte("again"), 0o644) },
		func() error { return os.Truncate(f, 9) },
		func() error { return os.Chmod(f, 0o600) },
		func() error { return os.Chtimes(f, time.Now(), time.Now()) },
		func() error { return os.Chtimes(f, time.Time{}, time.Now()) },
		func() error { return os.Link(f, g) },
		func() error { return os.Remove(g) },
		func() error { return os.Symlink(f, g) },
		func() error { return os.Rename(f, g) },
	} {
		own := fmt.Sprint("own", i)
		check(t, change())
		check(t, os.Mkdir(guest+"/"+own, 0o755))
		w.await(own, unix.IN_CREATE)
		clear(w.unread)
		check(t, os.Remove(host+"/"+own))
		w.await(own, unix.IN_DELETE)
		equal(t, fmt.Sprint("echoes of change ", i), fmt.Sprint(w.unread), "map[]")
	}
}

func TestAMountStaysWhenItsFolderIsMadeOrMoved(t *testing.T) {
	_, host, guest := shared(t)
	w := watch(t, guest, changeEvents)
	check(t, os.MkdirAll(host+"/d/point", 0o755))
	put(t, mountAt(t, guest+"/d/point", "tmpfs", "")+"/file", "mounted")
	check(t, os.Mkdir(host+"/marker", 0o755))
	w.await("marker", unix.IN_CREATE)
	check(t, os.Rename(host+"/d", host+"/moved"))
	w.await("d", unix.IN_MOVED_FROM)
	equal(t, "the mount", get(t, guest+"/moved/point/file"), "mounted")
	check(t, unix.Unmount(guest+"/moved/point", 0))
}

func TestWatchersUnderAFlood(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	guest := s.share(Export{Source: host})
	check(t, as(0, 0, nil, host, "mkdir flooded; touch quiet"))
	flooded, quiet := watch(t, guest+"/flooded", unix.IN_MODIFY|unix.IN_DELETE), watch(t, guest+"/quiet", unix.IN_MODIFY)
	var flood sync.WaitGroup
	flood.Go(func() {
		for i := range 10_000 {
			name := fmt.Sprint(host, "/flooded/", i)
			_, _ = os.WriteFile(name, nil, 0o644), os.Remove(name)
		}
	})
	for i := range 200 {
		put(t, guest+"/flooded/own", fmt.Sprint(i))
		equal(t, "the guest's own file", get(t, guest+"/flooded/own"), fmt.Sprint(i))
	}
	flood.Wait()
	s.sync()
	flooded.await("own", unix.IN_MODIFY)
	put(t, host+"/quiet", "at last")
	quiet.await("", unix.IN_MODIFY)
}

func TestChangesThatNobodyFetchesAreBounded(t *testing.T) {
	host := tmpfs(t)
	d := startDouble(t, "", Export{Source: host})
	d.pid = 7
	const made = 9000
	for i := range made {
		check(t, os.Symlink("x", fmt.Sprint(host, "/", i)))
	}
	command := func(name string) []byte {
		return d.ok(fuse.OpGetxattr, fuse.RootID, encode(fuse.Count{N: fileshare.ChangesSize}), []byte(name+"\x00"))
	}
	// The server reads its events after a change of its own.
	d.ok(fuse.OpMkdir, root, encode(fuse.MkdirIn{}), []byte("own\x00"))
	command(fileshare.ReplayBegin)
	count, folderEvents := 0, uint32(0)
	for page := command(fileshare.ReplayNext); len(page) > 0; page = command(fileshare.ReplayNext) {
		for c, rest, ok := fileshare.CutChange(page); ok; c, rest, ok = fileshare.CutChange(rest) {
			if count++; c.Path == "top1"+host {
				folderEvents = c.Events
			}
		}
	}
	equal(t, "changes", count, 8192+1)
	equal(t, "what stands for the rest", folderEvents, unix.IN_MODIFY)
	wantErr(t, "a name that was not announced", d.try(fuse.OpUnlink, root, []byte("0\x00")), unix.EPERM)
	command(fileshare.ReplayEnd)
	d.ok(fuse.OpUnlink, root, []byte("0\x00"))
}
