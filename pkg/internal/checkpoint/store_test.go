package checkpoint

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
)

func newStore(t *testing.T) string { return filepath.Join(t.TempDir(), "unpacked") }

// filesBeside lists all in the data directory that holds a store.
func filesBeside(t *testing.T, store string) (files []string) {
	check(t, filepath.WalkDir(filepath.Dir(store), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func TestCopiesShareOneUnpackingThatEndsWithTheirClones(t *testing.T) {
	dir, content := save(t)
	other, store := t.TempDir(), newStore(t)
	check(t, os.WriteFile(filepath.Join(other, FileName), content, 0o600))
	var monitors []*exec.Cmd
	var memories []string
	for _, dir := range []string{dir, other} {
		monitor := exec.Command("sleep", "1000")
		check(t, monitor.Start())
		defer func() { _ = monitor.Process.Kill() }()
		clone, identifyErr := hostproc.Identify(monitor.Process.Pid)
		image, err := Open(dir)
		check(t, identifyErr, err)
		unpacked, err := image.Unpack(t.Context(), store, clone)
		memory := filepath.Join(dir, "memory")
		check(t, err, os.Link(filepath.Join(unpacked, string(Memory)), memory))
		image.Close()
		monitors, memories = append(monitors, monitor), append(memories, memory)
	}
	if !bundle.SameFile(memories[0], memories[1]) {
		t.Error("each has a memory file of its own")
	}
	for _, monitor := range monitors {
		if Sweep(store); len(filesBeside(t, store)) == 0 {
			t.Error("nothing is kept while a clone runs")
		}
		check(t, monitor.Process.Kill())
		_ = monitor.Wait()
	}
	Sweep(store)
	if left := filesBeside(t, store); len(left) > 0 {
		t.Errorf("these have outlived the clones: %v", left)
	}
}

func TestASweepLeavesWhatARestoreIsUsing(t *testing.T) {
	dir, _ := save(t)
	store := newStore(t)
	image, unpacked, err := load(t, dir, store)
	check(t, err, os.RemoveAll(dir))
	Sweep(store)
	expectParts(t, unpacked)
	expectParts(t, image.shared.Path())
	image.Close()
	if left := filesBeside(t, store); len(left) > 0 {
		t.Errorf("these have outlived the restore: %v", left)
	}
}

func TestASweepRemovesWhatAKilledRestoreLeft(t *testing.T) {
	store := newStore(t)
	for _, dir := range []string{filepath.Join(store, "key.draft1"), filepath.Join(restoringDir(store), "1")} {
		check(t, os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, string(Memory)), nil, 0o600))
	}
	Sweep(store)
	if left := filesBeside(t, store); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestTheStoreMayBeRemovedAtAnyTime(t *testing.T) {
	dir, _ := save(t)
	store := newStore(t)
	_, unpacked, err := load(t, dir, store)
	check(t, err, os.RemoveAll(store))
	expectParts(t, unpacked)

	var restores sync.WaitGroup
	for range 4 {
		restores.Go(func() {
			for range 25 {
				if _, unpacked, err := load(t, dir, store); err != nil {
					t.Error(err)
				} else {
					expectParts(t, unpacked)
				}
			}
		})
	}
	done := make(chan struct{})
	go func() { restores.Wait(); close(done) }()
	for {
		select {
		case <-done:
			return
		default:
			_ = os.RemoveAll(store) // It fails if a restore has just added to it.
		}
	}
}
