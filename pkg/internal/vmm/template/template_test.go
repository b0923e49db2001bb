package template

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

// store is a directory of templates, and the guest files that they are made from.
type store struct {
	*testing.T
	dir, kernel string
	made        atomic.Int32
}

func newStore(t *testing.T) *store {
	s := &store{T: t, dir: t.TempDir(), kernel: filepath.Join(t.TempDir(), "kernel")}
	s.check(os.WriteFile(s.kernel, []byte("one"), 0o644))
	return s
}

func (s *store) check(err error) {
	s.Helper()
	if err != nil {
		s.Error(err)
	}
}

func (s *store) find(memoryMiB int64) Template {
	t, err := Find(s.dir, s.kernel, vmm.Machine{Kernel: s.kernel, Initramfs: s.kernel, MemoryMiB: memoryMiB, Disk: &vmm.Disk{}})
	s.check(err)
	return t
}

func (s *store) ensure(memoryMiB int64) Template {
	s.hold(memoryMiB).Close()
	return s.find(memoryMiB)
}

func (s *store) hold(memoryMiB int64) Held {
	t := s.find(memoryMiB)
	held, err := t.Ensure(s.Context(), func(dir string) error { return s.fill(t, dir, "snapshot") })
	s.check(err)
	return held
}

func (s *store) fill(t Template, dir, content string) (err error) {
	s.made.Add(1)
	for _, path := range t.paths(dir) {
		err = errors.Join(err, os.WriteFile(path, []byte(content), 0o644))
	}
	return err
}

func (s *store) expectMade(want int32) {
	s.Helper()
	if got := s.made.Load(); got != want {
		s.Errorf("%d templates were made, want %d", got, want)
	}
}

func TestConcurrentCallersMakeOneTemplate(t *testing.T) {
	s := newStore(t)
	var callers sync.WaitGroup
	for range 16 {
		callers.Go(func() { s.ensure(256) })
	}
	callers.Wait()
	s.expectMade(1)
}

func TestAChangeMeansANewTemplate(t *testing.T) {
	s := newStore(t)
	s.ensure(256)
	s.ensure(512)
	s.expectMade(2)
	s.check(os.WriteFile(s.kernel, []byte("another"), 0o644))
	saved := s.ensure(256)
	s.expectMade(3)
	for i, name := range []string{vmm.MemoryFile, vmm.DiskFile} {
		path := filepath.Join(saved.dir, name)
		s.check(errors.Join(os.Chmod(path, 0o644), os.Truncate(path, 1)))
		s.ensure(256)
		s.ensure(256)
		s.expectMade(4 + int32(i))
	}
}

func TestAFailedSnapshotIsNotKept(t *testing.T) {
	s := newStore(t)
	failure := errors.New("disk full")
	if _, err := s.find(256).Ensure(t.Context(), func(string) error { return failure }); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
	s.ensure(256)
	s.expectMade(1)
}

func TestTheStoreIsBounded(t *testing.T) {
	s := newStore(t)
	dead := s.find(1).dir
	s.check(errors.Join(os.WriteFile(dead+lockSuffix, nil, 0o600), os.Mkdir(dead+draftSuffix, 0o700)))
	for size := range int64(2 * MaxTemplates) {
		s.ensure(100 + size)
		s.ensure(100) // In constant use.
	}
	s.expectMade(2 * MaxTemplates)
	if entries, err := os.ReadDir(s.dir); err != nil || len(entries) != 2*MaxTemplates {
		t.Errorf("want %d templates and their locks, got %v (%v)", MaxTemplates, entries, err)
	}
}

func TestATemplateThatIsHeldIsNotRemoved(t *testing.T) {
	s := newStore(t)
	s.ensure(1)
	// One was found, and one made.
	inUse := []Held{s.hold(1), s.hold(2)}
	for size := range int64(2 * MaxTemplates) {
		s.ensure(100 + size)
	}
	all := func(string) bool { return true }
	s.check(Sweep(s.dir, all))
	for _, held := range inUse {
		_, err := os.Stat(filepath.Join(held.Path(), vmm.MemoryFile))
		s.check(err)
		held.Close()
	}
	s.check(Sweep(s.dir, all))
	if left, err := os.ReadDir(s.dir); err != nil || len(left) > 0 {
		t.Errorf("%v is left (%v)", left, err)
	}
}

func TestRemovingTheStoreNeverMixesTwoSnapshots(t *testing.T) {
	s := newStore(t)
	template, earlier := s.find(1), s.hold(2)
	var second Held
	first, err := template.Ensure(t.Context(), func(dir string) error {
		s.check(os.RemoveAll(s.dir))
		var err error
		second, err = template.Ensure(t.Context(), func(other string) error {
			s.check(s.fill(template, other, "second"))
			_ = s.fill(template, dir, "first") // The first maker goes on meanwhile.
			return nil
		})
		return err
	})
	defer second.Close()
	if first.Close(); err == nil {
		t.Error("the first maker has succeeded without its files")
	}
	if got, err := os.ReadFile(filepath.Join(second.Path(), vmm.MemoryFile)); string(got) != "second" {
		t.Errorf("the second maker's template holds %q (%v)", got, err)
	}
	s.ensure(2)
	defer earlier.Close()
	if _, err := os.Stat(filepath.Join(earlier.Path(), vmm.MemoryFile)); err == nil {
		t.Error("one who holds a removed template is given a file of its successor")
	}
}
