package crash

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/unwind"
)

const (
	// stackWindow is how much of a stack is kept at each of its ends, in bytes.
	stackWindow = 128 << 10
	maxModules  = 128
	// maxMaps bounds what is read of the list of mappings, in bytes.
	maxMaps = 8 << 20
)

// Snapshot is what is kept of a process to explain its end.
type Snapshot struct {
	signal unix.Signal
	// notes is nil if the core could not be read.
	notes *notes
	// stack is the first writable mapping that ends above the stack pointer.
	stack        mapping
	addressSpace uint64

	process unwind.Process
	// files are the memory, and then those of the modules.
	files []*os.File
}

// mapping is a line of /proc/PID/maps.
type mapping struct {
	unwind.Module
	permissions string
}

// Capture takes what it can of the process. Call [Snapshot.Explain] or the
// files stay open.
func (d *Dump) Capture() *Snapshot {
	s := &Snapshot{signal: d.Signal}
	n, err := readNotes(io.TeeReader(d.core, &d.head))
	if err != nil {
		return s
	}
	s.notes, s.process.Registers = &n, n.registers()
	s.addressSpace = d.addressSpace()
	maps, err := os.Open(d.file("maps"))
	if err != nil {
		return s
	}
	defer maps.Close()
	var kept []mapping
	s.stack, kept = readMaps(maps, s.process.Registers[unwind.SP])
	if memory, err := d.copyMemory(s.process.Registers[unwind.SP], append(kept, s.stack)); err == nil {
		s.files = append(s.files, memory)
		s.openModules(d, kept)
	}
	return s
}

// addressSpace returns the process's soft RLIMIT_AS.
func (d *Dump) addressSpace() uint64 {
	var limit unix.Rlimit
	if unix.Prlimit(d.PID, unix.RLIMIT_AS, nil, &limit) != nil {
		return unix.RLIM_INFINITY
	}
	return limit.Cur
}

// readMaps returns the stack that sp is in or has overrun, and the mappings of
// code and of the first thread's stack.
func readMaps(maps io.Reader, sp uint64) (stack mapping, kept []mapping) {
	for lines := bufio.NewScanner(io.LimitReader(maps, maxMaps)); lines.Scan(); {
		// The fields are range, permissions, offset, device, inode and path.
		fields := strings.SplitN(lines.Text(), " ", 6)
		if len(fields) < 6 {
			continue
		}
		start, end, _ := strings.Cut(fields[0], "-")
		m := mapping{permissions: fields[1], Module: unwind.Module{
			Start: hex(start), End: hex(end), Offset: hex(fields[2]), Path: strings.TrimLeft(fields[5], " "),
		}}
		if stack.End == 0 && m.End > sp && strings.HasPrefix(m.permissions, "rw") {
			stack = m
		}
		isModule := strings.Contains(m.permissions, "x") && strings.HasPrefix(m.Path, "/")
		if isModule && len(kept) < maxModules || m.Path == unwind.VDSO || m.Path == "[stack]" {
			kept = append(kept, m)
		}
	}
	return stack, kept
}

func hex(text string) uint64 {
	n, _ := strconv.ParseUint(text, 16, 64) // The kernel wrote it.
	return n
}

// copyMemory returns a sparse file with both ends of those mappings that are
// not files. A large array lies between the ends, and return addresses at them.
func (d *Dump) copyMemory(sp uint64, mappings []mapping) (*os.File, error) {
	memory, err := os.Open(d.file("mem"))
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	fd, err := unix.MemfdCreate("stack", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	kept := os.NewFile(uintptr(fd), "stack")
	keep := func(start, end uint64) {
		// What is missing only makes the trace shorter.
		_, _ = io.Copy(io.NewOffsetWriter(kept, int64(start)), io.NewSectionReader(memory, int64(start), int64(end-start)))
	}
	for i, m := range mappings {
		if strings.HasPrefix(m.Path, "/") || slices.Contains(mappings[:i], m) {
			continue
		}
		// A function may use some bytes below the stack pointer.
		const redZone = 128
		start := m.Start
		if m.Start+redZone <= sp && sp < m.End {
			start = sp - redZone
		}
		middle := min(start+stackWindow, m.End)
		keep(start, middle)
		keep(m.End-min(stackWindow, m.End-middle), m.End)
	}
	return kept, nil
}

// openModules opens the very files that are mapped, and none by its path.
func (s *Snapshot) openModules(d *Dump, mappings []mapping) {
	for _, m := range mappings {
		file := s.files[0]
		if m.Path != unwind.VDSO {
			file = openRegular(d.file(fmt.Sprintf("map_files/%x-%x", m.Start, m.End)))
		}
		if file != nil {
			s.process.Modules, s.files = append(s.process.Modules, m.Module), append(s.files, file)
		}
	}
}

// openRegular returns nil for a device, and for what cannot be opened.
func openRegular(path string) *os.File {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	// os.Open would ask a shared file's server whether it can be polled.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), path)
}
