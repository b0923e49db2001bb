package firecracker

// A clone maps its template privately, and a page that it reads and then writes
// costs three exits: one to map it, one to copy it, and one to map the copy. Most
// such pages are the same for every start. So the first clone leaves a list of
// them, and later ones get their copies before they run, at one exit each.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

const (
	// writtenFile lies beside a snapshot, and has the numbers of pages in its memory file.
	writtenFile = "written"
	pageSize    = 4096
	// maxWritten is several times what a start needs.
	maxWritten = 8192
)

// mapping is where a process has some pages of the memory file.
type mapping struct {
	address      uintptr
	first, count uint32
}

func mappingsOf(procDir string) ([]mapping, error) {
	maps, err := os.ReadFile(procDir + "/maps")
	var found []mapping
	for line := range strings.Lines(string(maps)) {
		var start, end, offset uintptr
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x", &start, &end, &offset); err == nil && strings.HasSuffix(line, "/"+vmm.MemoryFile+"\n") {
			found = append(found, mapping{start, uint32(offset / pageSize), uint32((end - start) / pageSize)})
		}
	}
	return found, err
}

// NoteWritten lists the pages that a clone of the template in dir has written,
// unless there is a list already. No workload may have run in the clone.
func NoteWritten(dir string, findPID func() (int, error)) error {
	path := filepath.Join(dir, writtenFile)
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	pid, err := findPID()
	if err != nil {
		return err
	}
	pages, err := writtenPages(fmt.Sprint("/proc/", pid))
	if err != nil {
		return err
	}
	list, err := binary.Append(nil, binary.NativeEndian, pages[:min(len(pages), maxWritten)])
	if err != nil {
		return err
	}
	// A part of a list, or a mix of two, is as safe to use as a whole one.
	return os.WriteFile(path, list, 0o400)
}

func writtenPages(procDir string) (pages []uint32, err error) {
	const entrySize, present, inFile = 8, 1 << 63, 1 << 61
	mappings, err := mappingsOf(procDir)
	if err != nil {
		return nil, err
	}
	table, err := os.Open(procDir + "/pagemap")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	for _, m := range mappings {
		entries := make([]byte, int(m.count)*entrySize)
		if _, err := table.ReadAt(entries, int64(m.address/pageSize*entrySize)); err != nil {
			return nil, err
		}
		for page := range m.count {
			if binary.NativeEndian.Uint64(entries[page*entrySize:])&(present|inFile) == present {
				pages = append(pages, m.first+page)
			}
		}
	}
	return pages, nil
}

// copyWritten gives a process its own copies of the pages that are listed in dir.
func copyWritten(dir string, pid int, procDir string) error {
	list, err := os.ReadFile(filepath.Join(dir, writtenFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	mappings, mapsErr := mappingsOf(procDir)
	if err := errors.Join(err, mapsErr); err != nil {
		return err
	}
	for entry := range slices.Chunk(list[:len(list)&^3], 4) {
		page := binary.NativeEndian.Uint32(entry)
		for _, m := range mappings {
			if page < m.first || page-m.first >= m.count {
				continue
			}
			// The kernel copies the page before it finds that there is nothing to write.
			nowhere := []unix.Iovec{{Len: 1}}
			_, err := unix.ProcessVMWritev(pid, nowhere, []unix.RemoteIovec{{Base: m.address + uintptr(page-m.first)*pageSize, Len: 1}}, 0)
			if !errors.Is(err, unix.EFAULT) {
				return os.NewSyscallError("process_vm_writev", err)
			}
		}
	}
	return nil
}
