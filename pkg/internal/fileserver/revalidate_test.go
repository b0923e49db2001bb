package fileserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

// read returns a file's content, or the error.
func read(path string) string {
	content, err := os.ReadFile(path)
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno.Error()
	}
	return string(content)
}

func write(path, text string) error { return os.WriteFile(path, []byte(text), 0o644) }

// Each change is followed at once by an open, with no sync between them. The server
// stands still until then, so that its notice is late.
func TestAnOpenSeesAllThatWasFinishedBeforeIt(t *testing.T) {
	inNewDir := func(dir, name, text string) error {
		return errors.Join(os.Mkdir(dir, 0o755), write(dir+"/"+name, text))
	}
	relink := func(dir, target string) error {
		return errors.Join(os.Symlink(target, dir+"/new"), os.Rename(dir+"/new", dir+"/f"))
	}
	changes := map[string]struct {
		// change is made in round n, and path is read before and after it.
		change func(dir, n string) error
		path   func(n string) string
	}{
		"a new file": {
			func(dir, n string) error { return write(dir+"/"+n, n) }, func(n string) string { return n },
		},
		"a new directory": {
			func(dir, n string) error { return inNewDir(dir+"/"+n, "f", n) }, func(n string) string { return n + "/f" },
		},
		"a write": {change: func(dir, n string) error { return write(dir+"/f", n) }},
		"a removal": {change: func(dir, n string) error {
			if os.Remove(dir+"/f") == nil {
				return nil
			}
			return write(dir+"/f", n)
		}},
		"a replaced file": {change: func(dir, n string) error { return errors.Join(write(dir+"/new", n), os.Rename(dir+"/new", dir+"/f")) }},
		"a replaced link": {change: func(dir, n string) error { return errors.Join(write(dir+"/"+n, n), relink(dir, n)) }},
		"a replaced link to a directory": {
			func(dir, n string) error { return errors.Join(inNewDir(dir+"/"+n, n, n), relink(dir, n)) }, func(n string) string { return "f/" + n },
		},
		"a replaced directory": {
			func(dir, n string) error {
				_ = os.Rename(dir+"/d", dir+"/"+n)
				return inNewDir(dir+"/d", "f", n)
			}, func(string) string { return "d/f" },
		},
		"a new file in a replaced directory": {
			func(dir, n string) error {
				_ = os.Rename(dir+"/d", dir+"/"+n)
				return inNewDir(dir+"/d", n, n)
			}, func(n string) string { return "d/" + n },
		},
	}
	for _, limits := range []string{"", `"Watches":0`} {
		eachKind(t, limits, func(t *testing.T, s *sandbox, host, guest string) {
			other := startSandbox(t, "").share(Export{Source: host})
			for name, c := range changes {
				for round := range rounds(16) {
					// A directory of its own, so that the change is the first that it has.
					dir, n, path := fmt.Sprint("/", name, round/2), strconv.Itoa(round), "f"
					if c.path != nil {
						path = c.path(n)
					}
					check(t, os.MkdirAll(host+dir, 0o755))
					read(guest + dir + "/" + path)
					s.whileStopped(func() { check(t, c.change([]string{host, other}[round/2%2]+dir, n)) })
					got := read(guest + dir + "/" + path)
					equal(t, name+", round "+n, got, read(host+dir+"/"+path))
				}
			}
		})
	}
}

func TestAnOpenMakesItsFileInTheNewDirectory(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		for round := range rounds(50) {
			dir := fmt.Sprint("/", round, "/d")
			check(t, os.MkdirAll(host+dir, 0o755))
			stat(t, guest+dir)
			check(t, errors.Join(os.Rename(host+dir, host+dir+".old"), os.Mkdir(host+dir, 0o755)))
			put(t, guest+dir+"/log", "new")
			equal(t, dir, read(host+dir+"/log"), "new")
		}
	})
}

// These calls would not try again after ESTALE.
func TestNamesCanBeMadeInADirectoryThatTheHostHasJustMoved(t *testing.T) {
	eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
		check(t, os.MkdirAll(host+"/d/sub", 0o755))
		held := int(open(t, guest+"/d/sub", os.O_RDONLY).Fd())
		check(t, errors.Join(os.Rename(host+"/d", host+"/moved"), os.MkdirAll(host+"/d/sub/both", 0o755)))
		check(t, unix.Mkdirat(held, "through a descriptor", 0o755))
		check(t, os.Mkdir(guest+"/moved/sub/both", 0o755))
	})
}

func TestAListingSeesAllThatWasFinishedBeforeIt(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		for round := range rounds(100) {
			put(t, fmt.Sprint(host, "/", round), "")
			equal(t, "names", len(must(os.ReadDir(guest))(t)), round+1)
		}
	})
}

func TestAnOpenSeesNewPermissions(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		check(t, as(0, 0, nil, host, "mkdir d; printf text >d/f"))
		// The server does not learn that a refused call is over until the thread's next open,
		// which is why that one is an exception in docs/reference/volumes.md. Here it is an allowed one.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		readAsNobody := func() string {
			_, _ = unix.SetfsuidRetUid(65534)
			defer func() { _, _ = unix.SetfsuidRetUid(0) }()
			return read(guest + "/d/f")
		}
		for round := range rounds(100) {
			path := host + []string{"/d", "/d/f"}[round%2]
			equal(t, "allowed", readAsNobody(), "text")
			check(t, os.Chmod(path, 0))
			equal(t, "after chmod of "+path, readAsNobody(), "permission denied")
			check(t, os.Chmod(path, 0o755))
		}
	})
}

func TestExecveSeesTheNewProgram(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		for round := range 50 {
			check(t, os.WriteFile(host+"/program", fmt.Append(nil, "#!/bin/sh\nprintf ", round), 0o755))
			equal(t, "output", string(must(exec.Command(guest+"/program").Output())(t)), strconv.Itoa(round))
		}
	})
}

func TestASystemDirectoryIsCachedUntilTheHostChangesIt(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, os.MkdirAll(host+"/usr/bin", 0o755))
	guest := s.share(Export{Source: host, Root: true})
	for round := range rounds(50) {
		name := fmt.Sprint("/usr/bin/", round)
		wantErr(t, "before", unix.Access(guest+name, 0), unix.ENOENT)
		if put(t, host+name, "new"); round == 0 {
			s.sync()
		}
		equal(t, name, read(guest+name), "new")
	}
}

func TestASystemFileIsAskedAboutOnceTheHostHasChangedOne(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, as(0, 0, nil, host, "mkdir usr; touch usr/first usr/second"))
	guest := s.share(Export{Source: host, Root: true})
	held := open(t, guest+"/usr/second", os.O_RDONLY)
	check(t, flock(held, unix.LOCK_EX))
	wantErr(t, "a lock through the relay's handle", flock(open(t, host+"/usr/second", os.O_RDONLY), unix.LOCK_SH|unix.LOCK_NB), unix.EAGAIN)
	get(t, guest+"/usr/first")
	put(t, host+"/usr/first", "changed")
	s.sync()
	for round := range rounds(100) {
		put(t, host+"/usr/second", strconv.Itoa(round))
		equal(t, "contents", get(t, guest+"/usr/second"), strconv.Itoa(round))
	}
}

func TestAnOpenSeesStoresToAMappingOnTheHost(t *testing.T) {
	_, host, guest := shared(t)
	put(t, host+"/f", "0")
	check(t, unix.Utimes(host+"/f", make([]unix.Timeval, 2)))
	mapped := must(unix.Mmap(int(open(t, host+"/f", os.O_RDWR).Fd()), 0, 1, unix.PROT_WRITE, unix.MAP_SHARED))(t)
	defer func() { check(t, unix.Munmap(mapped)) }()
	var fs unix.Statfs_t
	if check(t, unix.Statfs(host, &fs)); fs.Type == unix.TMPFS_MAGIC {
		t.Skip("on a tmpfs, a store changes not even the file's time")
	}
	equal(t, "at first", get(t, guest+"/f"), "0")
	for _, digit := range "123" {
		mapped[0] = byte(digit)
		equal(t, "after a store", get(t, guest+"/f"), string(digit))
	}
}
