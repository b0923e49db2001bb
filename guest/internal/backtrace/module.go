package backtrace

import (
	"cmp"
	"debug/dwarf"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/go-delve/delve/pkg/dwarf/frame"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// maxTables bounds the sections of a module that are read, in bytes.
const maxTables = 32 << 20

// module is a mapping of code, and once it is loaded the tables of its file.
// Those have the addresses that the linker gave, which are lower by bias.
type module struct {
	unwind.Module
	file io.ReaderAt

	elf     *elf.File
	bias    uint64
	rules   frame.FrameDescriptionEntries
	symbols []elf.Symbol
	// source is nil for a library of the system, and for a file without -g.
	source       *dwarf.Data
	hasSanitizer bool
}

// isSystem tells a library that came with the image from the programmer's own.
func (m *module) isSystem() bool {
	return isSystemLibrary(m.Path) || m.Path == unwind.VDSO || m.isSanitizer() || m.isValgrind()
}

// isValgrind knows its tools, such as memcheck-amd64-linux, and the libraries that they preload.
func (m *module) isValgrind() bool {
	return strings.HasSuffix(strings.TrimSuffix(m.Path, ".so"), "-amd64-linux")
}

func (m *module) isSanitizer() bool {
	return slices.ContainsFunc([]string{"libasan.so", "liblsan.so", "libtsan.so", "libclang_rt.asan", "libclang_rt.tsan"}, func(prefix string) bool {
		return strings.HasPrefix(path.Base(m.Path), prefix)
	})
}

func (m *module) load() error {
	return m.loadWith(m.checkSize, m.findBias, m.loadRules, m.loadSymbols, m.loadSource)
}

func (m *module) loadWith(steps ...func() error) (err error) {
	if m.elf != nil {
		return nil
	}
	if m.elf, err = elf.NewFile(m.file); err != nil {
		return err
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (m *module) checkSize() error {
	var total uint64
	for _, s := range m.elf.Sections {
		isTable := slices.Contains([]elf.SectionType{elf.SHT_SYMTAB, elf.SHT_DYNSYM, elf.SHT_STRTAB, elf.SHT_RELA}, s.Type)
		if isTable || s.Name == ".eh_frame" || isDebug(s) && !m.isSystem() {
			// Size is that after decompression.
			if total += min(s.Size, maxTables+1); total > maxTables {
				return fmt.Errorf("its tables are over the limit of %d MiB", maxTables>>20)
			}
		}
	}
	return nil
}

func isDebug(s *elf.Section) bool {
	return strings.HasPrefix(s.Name, ".debug_") || strings.HasPrefix(s.Name, ".zdebug_")
}

func (m *module) findBias() error {
	for _, p := range m.elf.Progs {
		if p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && p.Off < m.Offset+m.End-m.Start && m.Offset < p.Off+p.Filesz {
			m.bias = m.Start - m.Offset + p.Off - p.Vaddr
			return nil
		}
	}
	return errors.New("no segment of it is the code that ran")
}

func (m *module) loadRules() error {
	// With -g and -fno-asynchronous-unwind-tables, a program has both.
	for _, name := range []string{".eh_frame", ".debug_frame"} {
		section := m.elf.Section(name)
		if section == nil || isDebug(section) && m.isSystem() {
			continue
		}
		data, err := section.Data()
		if err != nil {
			return err
		}
		// The parser tells the two formats apart by whether there is an address.
		rules, err := frame.Parse(data, binary.LittleEndian, 0, wordSize, section.Addr)
		if err != nil {
			return err
		}
		m.rules = append(m.rules, rules...)
	}
	return nil
}

// ruleAt searches in order: a trace has too few frames to repay sorting.
func (m *module) ruleAt(address uint64) *frame.FrameDescriptionEntry {
	for _, rule := range m.rules {
		if rule.Cover(address) {
			return rule
		}
	}
	return nil
}

func (m *module) loadSource() (err error) {
	if !m.isSystem() && (m.elf.Section(".debug_info") != nil || m.elf.Section(".zdebug_info") != nil) {
		m.source, err = m.elf.DWARF()
	}
	return err
}

// framesAt returns at least one frame: the function at pc, after those that
// were inlined into it there.
func (m *module) framesAt(pc uint64) ([]unwind.Frame, error) {
	address := pc - m.bias
	frames, err := m.sourceAt(address)
	if err != nil {
		return nil, err
	}
	if len(frames) == 0 {
		frames = []unwind.Frame{{}}
	}
	outer := &frames[len(frames)-1]
	if outer.Function == "" {
		outer.Function = m.functionAt(address)
	}
	library := ""
	if m.isSystem() {
		library = path.Base(m.Path)
	} else if m.isLinkedSanitizer(address) {
		library = "libclang_rt.a"
	} else if m.isLinkedLibrary(address, *outer) {
		library = "libc.a"
	} else if outer.File == "" {
		library = archiveOfSymbol(outer.Function)
	}
	for i := range frames {
		frames[i].Library = cmp.Or(library, frames[i].Library)
	}
	return frames, nil
}
