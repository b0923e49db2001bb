package run

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestScratchIsRemovedAtAnyDepthAndNoLinkIsFollowed(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	kept := filepath.Join(outside, "kept")
	check(os.WriteFile(kept, nil, 0o644))
	name, err := makeScratch(dir, &unix.Ucred{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())})
	check(err)
	deepest := filepath.Join(dir, name)
	for range 200 {
		check(os.Symlink(outside, filepath.Join(deepest, "link")))
		deepest = filepath.Join(deepest, "d")
		check(os.Mkdir(deepest, 0o700))
	}
	var usual unix.Rlimit
	check(unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	check(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: usual.Max}))
	err = removeScratch(dir, name)
	check(unix.Setrlimit(unix.RLIMIT_NOFILE, &usual))
	check(err)
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
	_, err = os.Stat(kept)
	check(err)
}

func TestARequestOfAnyShapeIsReadOrRefused(t *testing.T) {
	for _, tc := range []struct {
		words          []string
		scratch, valid bool
	}{
		{[]string{""}, false, true},
		{[]string{"memory", "8m", "scratch", "", "a.out"}, true, true},
		{[]string{"memory", "a.out"}, false, true},
		{[]string{"memory", "max", "a.out"}, false, false},
		{[]string{"../cgroup.procs", "1", "a.out"}, false, false},
	} {
		request, scratch, err := parseRequest(tc.words)
		if (err == nil) != tc.valid || scratch != tc.scratch || !request.Contained {
			t.Errorf("%q: got %+v, %v", tc.words, request, err)
		}
	}
}
