package checkpoint

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
)

func TestMain(m *testing.M) {
	helper.Dispatch()
	m.Run()
}

// tracked is a VM whose snapshots have the pages that it wrote since the last.
type tracked struct {
	t     *testing.T
	spool string
	size  int64
	base  *os.File
	// pages and dirty have the byte with which a page is filled.
	pages, dirty map[int64]byte
}

func pageOf(fill byte) []byte { return bytes.Repeat([]byte{fill}, blockSize) }

// newTracked starts from a memory that has these pages.
func newTracked(t *testing.T, size int64, pages map[int64]byte) *tracked {
	if err := unix.Access("/dev/fuse", unix.W_OK); err != nil || os.Geteuid() != 0 {
		t.Skip("a spool takes root and /dev/fuse")
	}
	pieces := map[int64]string{}
	for page, fill := range pages {
		pieces[page*blockSize] = string(pageOf(fill))
	}
	return &tracked{t, t.TempDir() + "/spool", size, fileOf(t, size, pieces), pages, map[int64]byte{}}
}

func (v *tracked) fill(start, count int64, fill byte) {
	for page := start; page < min(start+count, v.size/blockSize); page++ {
		v.pages[page], v.dirty[page] = fill, fill
	}
}

func (v *tracked) open() (*Spool, *os.File) {
	spool, err := OpenSpool(v.spool, 1<<30)
	check(v.t, err)
	file, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", spool.Mount.Fd()), os.O_WRONLY|os.O_CREATE, 0)
	check(v.t, err)
	check(v.t, file.Truncate(0), file.Truncate(v.size))
	return spool, file
}

// dump writes as Firecracker does.
func (v *tracked) dump(file *os.File) {
	var run []byte
	for _, page := range slices.Sorted(maps.Keys(v.dirty)) {
		run = append(run, pageOf(v.dirty[page])...)
		if _, more := v.dirty[page+1]; !more {
			// The kernel cuts a long write where the buffer's pages end.
			aligned, err := unix.Mmap(-1, 0, len(run), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
			check(v.t, err)
			_, err = file.WriteAt(aligned[:copy(aligned, run)], (page+1)*blockSize-int64(len(run)))
			check(v.t, err, unix.Munmap(aligned))
			run = nil
		}
	}
	check(v.t, file.Sync(), file.Close())
	clear(v.dirty)
}

// save makes a checkpoint in dir, and without commit fails at the end.
func (v *tracked) save(dir string, commit bool) error {
	spool, file := v.open()
	defer spool.Close()
	v.dump(file)
	draft, err := NewDraft(dir)
	check(v.t, err, spool.Seal(draft))
	defer draft.Close()
	for _, part := range []Part{State, Files, Disk} {
		check(v.t, draft.Add(v.t.Context(), part, fileOf(v.t, 0, map[int64]string{0: string(part)})))
	}
	if err := spool.AddMemory(v.t.Context(), draft, v.base); err != nil || !commit {
		return err
	}
	return draft.Commit(exampleManifest())
}

// expect checks that a checkpoint has each page that is not zeros, and once.
func (v *tracked) expect(dir string) {
	v.t.Helper()
	image, err := Open(dir)
	check(v.t, err)
	defer image.Close()
	want := maps.Clone(v.pages)
	maps.DeleteFunc(want, func(_ int64, fill byte) bool { return fill == 0 })
	check(v.t, image.unpack(""), image.Sections[Memory].each(image.file, func(at int64, block []byte) error {
		fill, ok := want[at/blockSize]
		if delete(want, at/blockSize); !ok || !bytes.Equal(block, pageOf(fill)) {
			return fmt.Errorf("page %d has %d, want %d (%v)", at/blockSize, block[0], fill, ok)
		}
		return nil
	}))
	if size := image.Sections[Memory].Size; len(want) > 0 || size != v.size {
		v.t.Fatalf("%d pages are missing, of a memory of %d bytes", len(want), size)
	}
}

// spooled returns the files that hold pages.
func (v *tracked) spooled() (files []os.FileInfo) {
	paths, _ := filepath.Glob(v.spool + "/*" + pagesSuffix)
	for _, path := range paths {
		info, err := os.Stat(path)
		check(v.t, err)
		files = append(files, info)
	}
	return files
}

func dirOnAnotherMount(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "csbx-test")
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func TestNoPageIsLeftOutWhateverBecameOfEarlierCheckpoints(t *testing.T) {
	const pages = 700
	v := newTracked(t, pages*blockSize, map[int64]byte{0: 9, 1: 9, 300: 9, pages - 1: 9})
	here, elsewhere, random := t.TempDir(), dirOnAnotherMount(t), rand.New(rand.NewPCG(1, 2))
	for _, step := range "heufhokeofeeeeeekuoh" {
		for range 1 + random.IntN(3) {
			v.fill(random.Int64N(pages), 1+random.Int64N([]int64{9, 400}[random.IntN(2)]), byte(random.IntN(3)))
		}
		switch step {
		case 'h':
			check(t, v.save(here, true))
			v.expect(here)
			info, err := os.Stat(filepath.Join(here, FileName))
			if files := v.spooled(); err != nil || len(files) != 1 || !os.SameFile(files[0], info) {
				t.Fatalf("the pages are in %d files besides the checkpoint (%v)", len(files), err)
			}
			check(t, os.Remove(filepath.Join(here, FileName)))
		case 'e':
			check(t, v.save(elsewhere, true))
			if v.expect(elsewhere); len(v.spooled()) > maxLayers {
				t.Fatalf("the spool has %d layers", len(v.spooled()))
			}
		case 'u': // It is not committed.
			check(t, v.save(here, false))
		case 'o': // The recorder is left with no parent as the snapshot begins.
			spool, file := v.open()
			spool.Close()
			v.dump(file)
			check(t, spool.recorder.Wait())
		case 'f', 'k': // The snapshot fails, or its recorder is killed, and so the pages stay dirty.
			spool, file := v.open()
			for page := range v.dirty {
				_, err := file.WriteAt(pageOf(7), page*blockSize)
				check(t, err)
			}
			if step == 'k' {
				spool.recorder.Kill()
			}
			if _, err := file.WriteAt([]byte("part"), 0); err == nil {
				t.Fatal("a part of a page was taken")
			}
			file.Close()
			spool.Close()
			_ = spool.recorder.Wait()
		}
	}
}

func TestAHugeMemoryCostsOnlyItsPages(t *testing.T) {
	const size = 1 << 40
	v, dir := newTracked(t, size, map[int64]byte{7: 1}), t.TempDir()
	v.fill(size/blockSize-1, 1, 2)
	check(t, v.save(dir, true))
	if v.expect(dir); v.spooled()[0].Size() > 6*blockSize {
		t.Errorf("five blocks take %d bytes", v.spooled()[0].Size())
	}
	v.spool, v.base = t.TempDir(), fileOf(t, blockSize, nil)
	wantError(t, "another VM's base", v.save(dir, true), "the one that it started from")
}

func TestAFailedDraftKeepsOnlyItsSnapshot(t *testing.T) {
	v := newTracked(t, 9*blockSize, map[int64]byte{1: 1, 2: 1})
	v.fill(0, 1, 2)
	check(t, v.save(t.TempDir(), false))
	if size := v.spooled()[0].Size(); size != headerSize+offsetSize+blockSize {
		t.Errorf("one page takes %d bytes", size)
	}
}

func TestPagesAreNotTakenFromACheckpointThatWasWrittenOver(t *testing.T) {
	var dirs []string
	var v *tracked
	for fill := range byte(2) {
		v, dirs = newTracked(t, 9*blockSize, map[int64]byte{}), append(dirs, t.TempDir())
		v.fill(0, 2, 1+fill)
		check(t, v.save(dirs[fill], true))
	}
	other, err := os.ReadFile(filepath.Join(dirs[0], FileName))
	check(t, err, os.WriteFile(filepath.Join(dirs[1], FileName), other, 0o600))
	wantError(t, "the next checkpoint", v.save(t.TempDir(), true), "has been written over")
}

func TestAVMMCanWriteEachPageOnceAndNothingElse(t *testing.T) {
	v := newTracked(t, 2*blockSize, nil)
	write := func(at int64) func(*os.File) error {
		return func(file *os.File) error {
			_, err := file.WriteAt(pageOf(1), at)
			return err
		}
	}
	for name, misuse := range map[string]func(*os.File) error{
		"a page again": write(0), "across pages": write(blockSize - 1), "beyond the end": write(2 * blockSize),
		"another size": func(file *os.File) error { return file.Truncate(3 * blockSize) },
	} {
		spool, file := v.open()
		check(t, write(0)(file))
		if err, next := misuse(file), write(blockSize)(file); !errors.Is(err, unix.EINVAL) || next == nil {
			t.Errorf("%s gave %v, and the next write %v", name, err, next)
		}
		draft, err := NewDraft(t.TempDir())
		check(t, err, file.Close())
		wantError(t, name, spool.Seal(draft), "has not written its memory")
		draft.Close()
		if spool.Close(); len(v.spooled()) > 0 {
			t.Errorf("%s left a layer", name)
		}
	}
}
