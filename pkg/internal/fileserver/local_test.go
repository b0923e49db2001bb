package fileserver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
)

func TestAppendsAreWhole(t *testing.T) {
	lines := rounds(200)
	for name, start := range map[string]func(t *testing.T, path string) *os.File{
		"write-only": func(t *testing.T, path string) *os.File { return open(t, path, os.O_WRONLY|os.O_APPEND) },
		"read-write": func(t *testing.T, path string) *os.File { return open(t, path, os.O_RDWR|os.O_APPEND) },
		"set later": func(t *testing.T, path string) *os.File {
			f := open(t, path, os.O_WRONLY)
			must(unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_APPEND))(t)
			return f
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, host, first := shared(t)
			second := startSandbox(t, "").share(Export{Source: host, Root: true})
			put(t, host+"/log", "")
			var writers sync.WaitGroup
			for i, dir := range []string{first, second, host} {
				f, line := start(t, dir+"/log"), strings.Repeat(string(rune('a'+i)), 2999)+"\n"
				writers.Go(func() {
					for range lines {
						_, err := f.WriteString(line)
						wantErr(t, "append", err, nil)
					}
				})
			}
			writers.Wait()
			whole := 0
			for line := range strings.Lines(get(t, host+"/log")) {
				if strings.Count(line, line[:1]) == 2999 && len(line) == 3000 {
					whole++
				}
			}
			equal(t, "whole lines", whole, 3*lines)
			s.sync()
			equal(t, "the guest sees the same", get(t, first+"/log") == get(t, host+"/log"), true)
		})
	}
}

// views are the ways in which a guest sees a host folder.
var views = map[string]func(s *sandbox, host string) string{
	"bind":    func(s *sandbox, host string) string { return s.share(Export{Source: host}) },
	"root":    func(s *sandbox, host string) string { return s.share(Export{Source: host, Root: true}) },
	"overlay": (*sandbox).overlay,
}

// replacements each give the name "f" a new file with a text, in one step.
var replacements = map[string]func(dir string, round int, text string) error{
	"file": func(dir string, _ int, text string) error {
		return errors.Join(os.WriteFile(dir+"/new", []byte(text), 0o644), os.Rename(dir+"/new", dir+"/f"))
	},
	"symlink": func(dir string, round int, text string) error {
		target := fmt.Sprint("version", round)
		return errors.Join(os.WriteFile(dir+"/"+target, []byte(text), 0o644), os.Symlink(target, dir+"/new"), os.Rename(dir+"/new", dir+"/f"))
	},
	// As Kubernetes updates a ConfigMap.
	"linked folder": func(dir string, round int, text string) error {
		target := fmt.Sprint("version", round)
		_ = os.Symlink("data/f", dir+"/f")
		return errors.Join(os.Mkdir(dir+"/"+target, 0o755), os.WriteFile(dir+"/"+target+"/f", []byte(text), 0o644),
			os.Symlink(target, dir+"/new"), os.Rename(dir+"/new", dir+"/data"))
	},
}

// whileChanging calls look again and again, while change makes the rounds from 1 to last.
func whileChanging(t *testing.T, last int, change func(round int) error, look func()) {
	done := make(chan error, 1)
	go func() {
		var err error
		for round := 1; round <= last && err == nil; round++ {
			time.Sleep(2 * time.Millisecond)
			err = change(round)
		}
		done <- err
	}()
	for len(done) == 0 {
		look()
	}
	check(t, <-done)
}

func TestTheHostReplacesWhatTheGuestReads(t *testing.T) {
	last := rounds(50)
	for kind, share := range views {
		for name, replace := range replacements {
			t.Run(kind+" "+name, func(t *testing.T) {
				s, host := startSandbox(t, ""), folder(t)
				text := func(round int) string { return fmt.Sprint("<", strings.Repeat("x", round), ">") }
				check(t, replace(host, 0, text(0)))
				guest := share(s, host)
				whileChanging(t, last, func(round int) error { return replace(host, round, text(round)) }, func() {
					stat(t, guest+"/f")
					got := get(t, guest+"/f")
					equal(t, "contents", got, text(max(len(got)-2, 0)))
				})
				s.sync()
				equal(t, "the last contents", get(t, guest+"/f"), text(last))
			})
		}
	}
}

func TestAnOverlayShowsTheHostsEdits(t *testing.T) {
	for name, limits := range map[string]string{"watched": "", "unwatched": `"Watches":0`} {
		t.Run(name, func(t *testing.T) {
			s, host := startSandbox(t, limits), folder(t)
			check(t, as(0, 0, nil, host, "mkdir sub old; for f in sub/edited sub/appended sub/removed sub/mode old/f own; do echo one >$f; done"))
			guest := s.overlay(host)
			put(t, guest+"/own", "the guest's\n")
			look := func() string {
				var seen []string
				for _, name := range []string{"sub/edited", "sub/appended", "sub/removed", "sub/new", "old/f", "moved/f", "own"} {
					text, err := os.ReadFile(guest + "/" + name)
					if !errors.Is(err, unix.ENOENT) {
						check(t, err)
						seen = append(seen, name+" "+strings.Join(strings.Fields(string(text)), " "))
					}
				}
				return fmt.Sprint(strings.Join(seen, ", "), "; ", len(must(os.ReadDir(guest+"/sub"))(t)), "; ", describe(t, guest+"/sub/mode"))
			}
			equal(t, "at first", look(), "sub/edited one, sub/appended one, sub/removed one, old/f one, own the guest's; 4; 0:0 644")
			check(t, as(0, 0, nil, host, `sed -i s/one/two/ sub/edited own; echo two >>sub/appended; rm sub/removed
				echo new >sub/new; touch sub/unseen; chmod 755 sub/mode; mv old moved`))
			s.sync()
			equal(t, "then", look(), "sub/edited two, sub/appended one two, sub/new new, moved/f one, own the guest's; 5; 0:0 755")

			check(t, as(0, 0, nil, host, "sed -i s/two/three/ sub/edited"))
			eventually(t, "an edit shows with no sync", func() bool { return get(t, guest+"/sub/edited") == "three\n" })
		})
	}
}

func TestBirthTimes(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		birth := func(path string) unix.StatxTimestamp {
			var st unix.Statx_t
			check(t, unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_BTIME, &st))
			if st.Mask&unix.STATX_BTIME == 0 {
				return unix.StatxTimestamp{}
			}
			return st.Btime
		}
		put(t, guest+"/f", "")
		if birth(host+"/f").Sec == 0 {
			t.Skip("this file system keeps no birth times")
		}
		equal(t, "birth", birth(guest+"/f"), birth(host+"/f"))
	})
}

func TestInotifyIsChargedToTheSandbox(t *testing.T) {
	// The kernel shows no instance's owner, so the test uses up the sandbox's.
	limit := get(t, "/proc/sys/fs/inotify/max_user_instances")
	if len(strings.TrimSpace(limit)) > 4 {
		t.Skip("this host allows a user too many inotify instances to use them up")
	}
	watches := func() (found bool) {
		d := startDouble(t, "", Export{Source: folder(t)})
		for _, fd := range must(filepath.Glob(d.proc("fd/*")))(t) {
			target, _ := os.Readlink(fd)
			found = found || target == "anon_inode:inotify"
		}
		return found
	}
	equal(t, "it watches", watches(), true)
	check(t, thread.Dispose(func() error {
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uintptr(sandboxUser), uintptr(sandboxUser), uintptr(sandboxUser)); errno != 0 {
			return errno
		}
		for {
			fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
			if err != nil {
				return nil
			}
			t.Cleanup(func() { closeAll(fd) })
		}
	}))
	equal(t, "it watches with none of its user's instances left", watches(), false)
}

// Where the host takes more than one step, a name may be missing for a moment.
func TestNoCallIsStaleWhileTheHostRebuilds(t *testing.T) {
	fill := func(dir string) error {
		return errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(dir+"/f", []byte("text"), 0o644), os.Symlink("f", dir+"/link"))
	}
	rebuilds := map[string]func(dir string) error{
		"exchange": func(dir string) error {
			return errors.Join(fill(dir+"/new"), unix.Renameat2(unix.AT_FDCWD, dir+"/new", unix.AT_FDCWD, dir+"/d", unix.RENAME_EXCHANGE), os.RemoveAll(dir+"/new"))
		},
		"move away": func(dir string) error {
			return errors.Join(os.RemoveAll(dir+"/old"), os.Rename(dir+"/d", dir+"/old"), fill(dir+"/d"))
		},
		"remove": func(dir string) error { return errors.Join(os.RemoveAll(dir+"/d"), fill(dir+"/d")) },
	}
	calls := map[string]func(dir string) error{
		"read":     func(dir string) error { _, err := os.ReadFile(dir + "/link"); return err },
		"list":     func(dir string) error { _, err := os.ReadDir(dir); return err },
		"stat":     func(dir string) error { _, err := os.Stat(dir + "/f"); return err },
		"readlink": func(dir string) error { _, err := os.Readlink(dir + "/link"); return err },
		"access":   func(dir string) error { return unix.Access(dir+"/f", unix.R_OK) },
		"chmod":    func(dir string) error { return os.Chmod(dir+"/f", 0o600) },
		"append": func(dir string) error {
			f, err := os.OpenFile(dir+"/f", os.O_WRONLY|os.O_APPEND, 0)
			if err != nil {
				return err
			}
			_, err = f.WriteString("more")
			return errors.Join(err, f.Close())
		},
	}
	for kind, share := range views {
		for name, rebuild := range rebuilds {
			t.Run(kind+" "+name, func(t *testing.T) {
				s, host := startSandbox(t, ""), folder(t)
				check(t, fill(host+"/d"))
				guest, failures := share(s, host), map[string]int{}
				whileChanging(t, rounds(50), func(int) error { return rebuild(host) }, func() {
					for name, call := range calls {
						if kind == "overlay" && (name == "chmod" || name == "append") {
							continue // the guest would have its own copy from then on
						}
						if err := call(guest + "/d"); err != nil && !errors.Is(err, unix.ENOENT) {
							failures[fmt.Sprint(name, ": ", err)]++
						}
					}
				})
				if len(failures) > 0 {
					t.Error(failures)
				}
				s.sync()
				equal(t, "in the end", get(t, guest+"/d/link")[:4], "text")
			})
		}
	}
}
