package sanitizer

import (
	"bufio"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

const (
	// maxData bounds what is read of a program, in bytes, and maxOptions what is kept.
	maxData     = 64 << 20
	maxOptions  = 256
	maxSegments = 64
	maxKnown    = 64
)

var leakCheck = option{"detect_leaks", "1"}

// program is what an executable's strings say of its sanitizer.
type program struct {
	// options are those that may be compiled in, as by __asan_default_options.
	options options
	// needsShadow is for any sanitizer but UndefinedBehaviorSanitizer.
	needsShadow bool
}

// programCache spares a test suite the reading of its program at each start.
type programCache struct {
	mu    sync.Mutex
	known map[version]program
}

type version struct {
	device, inode uint64
	size          int64
	changed       unix.Timespec
}

func (c *programCache) of(pid int) program {
	var stat unix.Stat_t
	if unix.Stat(proc.Path(pid, "exe"), &stat) != nil {
		return program{}
	}
	v := version{stat.Dev, stat.Ino, stat.Size, stat.Ctim}
	c.mu.Lock()
	p, ok := c.known[v]
	c.mu.Unlock()
	if ok {
		return p
	}
	if file := openPlain(proc.Path(pid, "exe")); file != nil {
		defer file.Close()
		p = readProgram(dataOf(file))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known == nil || len(c.known) == maxKnown {
		c.known = map[version]program{}
	}
	c.known[v] = p
	return p
}

// dataOf returns the segments of an executable that may have strings. debug/elf would
// parse far more of a hostile file.
func dataOf(file io.ReaderAt) io.Reader {
	var header elf.Header64
	_ = binary.Read(io.NewSectionReader(file, 0, maxData), binary.LittleEndian, &header) // Then it has no segments.
	segments := make([]elf.Prog64, min(header.Phnum, maxSegments))
	_ = binary.Read(io.NewSectionReader(file, int64(header.Phoff), maxData), binary.LittleEndian, segments)
	var data []io.Reader
	for _, s := range segments {
		// Code that starts the file has the constants in its segment.
		if elf.ProgType(s.Type) == elf.PT_LOAD && (elf.ProgFlag(s.Flags)&elf.PF_X == 0 || s.Off == 0) {
			data = append(data, io.NewSectionReader(file, int64(s.Off), int64(min(s.Filesz, maxData))))
		}
	}
	return io.LimitReader(io.MultiReader(data...), maxData)
}

// readProgram goes by strings, which a stripped program has too. One that is a list of
// options counts as asked for. At worst a default is then withheld, and the program is
// stopped with the remedy.
func readProgram(data io.Reader) (p program) {
	// Each runtime has its name, and a program that loads one has the library's.
	marks := map[string]bool{
		"AddressSanitizer": false, "LeakSanitizer": false, "MemorySanitizer": false, "ThreadSanitizer": false,
		"libasan": false, "liblsan": false, "libtsan": false,
		"__lsan_do_leak_check": false, "__lsan_do_recoverable_leak_check": false, "LLVMFuzzerTestOneInput": false,
	}
	for reader := bufio.NewReaderSize(data, 64<<10); ; {
		text, err := reader.ReadSlice(0)
		if err != nil && len(text) == 0 {
			break
		}
		const shortest = len("libasan\x00")
		if len(text) < shortest {
			continue
		}
		// What comes before a string need not end in a NUL.
		text = text[:len(text)-1]
		text = text[bytes.LastIndexFunc(text, func(r rune) bool { return r > '~' || r < ' ' && !strings.ContainsRune(separators, r) })+1:]
		stem, _, _ := bytes.Cut(text, []byte("."))
		if _, isMark := marks[string(stem)]; isMark {
			marks[string(stem)] = true
		} else if bytes.ContainsRune(text, '=') {
			p.options = append(p.options, slices.DeleteFunc(parseOptions(string(text)), isOfNoAccount)...)
			p.options = p.options[:min(len(p.options), maxOptions)]
		}
	}
	hasRuntime := marks["AddressSanitizer"] || marks["LeakSanitizer"]
	onlyForLeaks := marks["liblsan"] || marks["LeakSanitizer"] && !marks["AddressSanitizer"]
	// A runtime has these names itself, and libFuzzer calls them unasked.
	callsCheck := (marks["__lsan_do_leak_check"] || marks["__lsan_do_recoverable_leak_check"]) && !marks["LLVMFuzzerTestOneInput"]
	if onlyForLeaks || callsCheck && !hasRuntime {
		p.options = append(p.options, leakCheck)
	}
	p.needsShadow = hasRuntime || marks["MemorySanitizer"] || marks["ThreadSanitizer"] || marks["libasan"] || marks["liblsan"] || marks["libtsan"]
	return p
}

// isOfNoAccount tells an option that bears on no default, or that a program has yet to format.
func isOfNoAccount(o option) bool {
	if strings.HasPrefix(o.name, "include") {
		return false
	}
	return strings.HasPrefix(o.value, "%") || !slices.ContainsFunc([]string{NoLeakCheck, NoSymbolizer, KeepCores, AbortAtLimit}, func(d string) bool {
		return strings.HasPrefix(d, o.name+"=")
	})
}
