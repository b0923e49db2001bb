package firecracker

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

func TestALaterCloneGetsCopiesOfWhatTheFirstWrote(t *testing.T) {
	const pages, unmapped = 64, 8
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, content := t.TempDir(), bytes.Repeat([]byte("template"), pages*pageSize/8)
	check(os.WriteFile(filepath.Join(dir, vmm.MemoryFile), content, 0o400))
	file, err := os.Open(filepath.Join(dir, vmm.MemoryFile))
	check(err)
	defer file.Close()
	clone := func() []byte {
		memory, err := unix.Mmap(int(file.Fd()), unmapped*pageSize, (pages-unmapped)*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
		check(err)
		return memory
	}

	first := clone()
	check(copyWritten(dir, os.Getpid(), "/proc/self"))
	first[0], first[20*pageSize+5] = first[40*pageSize], 0
	check(NoteWritten(dir, func() (int, error) { return os.Getpid(), nil }))
	check(NoteWritten(dir, func() (int, error) { return 0, errors.New("the list was made again") }))
	check(unix.Munmap(first))

	// Pages that are not mapped, and a number that is cut short, are passed over.
	path := filepath.Join(dir, writtenFile)
	list, err := os.ReadFile(path)
	check(errors.Join(err, os.Remove(path)))
	check(os.WriteFile(path, append(binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(list, 1), pages), 9), 0o400))

	later := clone()
	defer func() { check(unix.Munmap(later)) }()
	check(copyWritten(dir, os.Getpid(), "/proc/self"))
	if own, err := writtenPages("/proc/self"); err != nil || !slices.Equal(own, []uint32{unmapped, unmapped + 20}) {
		t.Errorf("the clone has its own pages %v (%v)", own, err)
	}
	if !bytes.Equal(later, content[unmapped*pageSize:]) {
		t.Error("the clone's memory is not the template's")
	}
}
