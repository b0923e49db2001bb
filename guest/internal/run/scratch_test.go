package run

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestScratchIsRemovedAtAnyDepthAndNoLinkIsFollowed(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	kept := filepath.Join(outside, "kept")
	check(t, os.WriteFile(kept, nil, 0o644))
	name, err := makeScratch(dir, &unix.Ucred{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())})
	check(t, err)
	deepest := filepath.Join(dir, name)
	for range 200 {
		check(t, os.Symlink(outside, filepath.Join(deepest, "link")))
		deepest = filepath.Join(deepest, "d")
		check(t, os.Mkdir(deepest, 0o700))
	}
	var usual unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: usual.Max}))
	err = removeScratch(dir, name)
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &usual))
	check(t, err)
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
	_, err = os.Stat(kept)
	check(t, err)
}
