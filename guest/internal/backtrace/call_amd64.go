package backtrace

import (
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// A library's frames seldom have the name that the programmer wrote: strlen is
// a nameless variant for this CPU, and system jumps to a static function. The
// program's call instruction still has it.

// The instructions that are followed by a distance of four bytes.
const (
	callDirect   = "\xe8"
	jumpDirect   = "\xe9"
	callIndirect = "\xff\x15"
	jumpIndirect = "\xff\x25"
)

const distanceSize = 4

// calledBefore names the library function that the instruction before a return
// address called. Where that does not tell, it returns otherwise.
func (m *module) calledBefore(returnAddress uint64, otherwise string) string {
	end := returnAddress - m.bias
	if slot, ok := m.target(end-uint64(len(callIndirect)+distanceSize), callIndirect); ok {
		return cmp.Or(m.importAt(slot), otherwise)
	}
	callee, ok := m.target(end-uint64(len(callDirect)+distanceSize), callDirect)
	if !ok {
		return otherwise
	}
	if name := m.functionAt(callee); name != "" {
		// One of the program's own has jumped to the library as its last act.
		if !m.isLinkedLibrary(callee, unwind.Frame{Function: name}) {
			return otherwise
		}
		return name
	}
	// A stub's jump may come after endbr64, and after that the prefix bnd.
	for _, skipped := range []uint64{0, 4, 5} {
		if slot, ok := m.target(callee+skipped, jumpIndirect); ok {
			return cmp.Or(m.importAt(slot), otherwise)
		}
	}
	return otherwise
}

// entryAt names the function by which a program came to a frame of a library.
func (m *module) entryAt(pc uint64, frame unwind.Frame) string {
	// In glibc all of system, but for a test of its argument, is such a jump.
	const reach = 16
	if rule, system := m.ruleAt(pc-m.bias), m.addressOf("system"); rule != nil && system != 0 {
		for offset := range uint64(reach) {
			if target, ok := m.target(system+offset, jumpDirect); ok && target == rule.Begin() {
				return "system"
			}
		}
	}
	return frame.Function
}

// target returns where the instruction at an address points, if it has that opcode.
func (m *module) target(address uint64, opcode string) (uint64, bool) {
	code := make([]byte, len(opcode)+distanceSize)
	if _, err := m.file.ReadAt(code, int64(address+m.bias-m.Start+m.Offset)); err != nil || !bytes.HasPrefix(code, []byte(opcode)) {
		return 0, false
	}
	return address + uint64(len(code)) + uint64(int32(binary.LittleEndian.Uint32(code[len(opcode):]))), true
}

// importAt names the function whose address the loader puts in a slot.
func (m *module) importAt(slot uint64) string {
	for _, section := range m.elf.Sections {
		if section.Type != elf.SHT_RELA {
			continue
		}
		var entry elf.Rela64
		entries, _ := section.Data() // What cannot be read names nothing.
		for size := binary.Size(entry); len(entries) >= size; entries = entries[size:] {
			if binary.LittleEndian.Uint64(entries) != slot {
				continue
			}
			_, _ = binary.Decode(entries, binary.LittleEndian, &entry) // There are enough bytes.
			if elf.R_X86_64(elf.R_TYPE64(entry.Info)) == elf.R_X86_64_IRELATIVE {
				return m.functionAt(uint64(entry.Addend))
			}
			// The list leaves out the table's first symbol, which is null.
			imports, _ := m.elf.DynamicSymbols()
			if index := elf.R_SYM64(entry.Info) - 1; uint64(index) < uint64(len(imports)) {
				return imports[index].Name
			}
		}
	}
	return ""
}
