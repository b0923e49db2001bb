package backtrace

import (
	"debug/elf"
	"errors"
	"slices"
	"strings"

	"github.com/csbx/csbx/guest/internal/unwind"
)

func (m *module) loadSymbols() error {
	symbols, err := m.elf.Symbols()
	if errors.Is(err, elf.ErrNoSymbols) {
		symbols, err = m.elf.DynamicSymbols()
	}
	if err != nil && !errors.Is(err, elf.ErrNoSymbols) {
		return err
	}
	m.symbols = slices.DeleteFunc(symbols, func(s elf.Symbol) bool {
		kind := elf.ST_TYPE(s.Info)
		return s.Section == elf.SHN_UNDEF || kind != elf.STT_FUNC && kind != elf.STT_GNU_IFUNC
	})
	m.hasSanitizer = slices.ContainsFunc([]string{"__asan_init", "__lsan_init", "__msan_init", "__tsan_init"}, func(name string) bool {
		return m.addressOf(name) != 0
	})
	return nil
}

// addressOf returns zero for a function that the module does not have.
func (m *module) addressOf(function string) uint64 {
	for i := range m.symbols {
		if m.symbols[i].Name == function {
			return m.symbols[i].Value
		}
	}
	return 0
}

// functionAt names the function at an address as its caller would have, or
// returns "".
func (m *module) functionAt(address uint64) string {
	best := ""
	for i := range m.symbols {
		if s := &m.symbols[i]; address-s.Value < s.Size && (best == "" || isPlainer(s.Name, best)) {
			best = s.Name
		}
	}
	if wrapped, ok := strings.CutPrefix(strings.TrimLeft(best, "_"), "interceptor_"); ok && m.isLinkedSanitizer(address) {
		best = wrapped
	}
	// The compiler adds suffixes such as .cold and .part.0, and the linker versions.
	if end := strings.IndexAny(best, ".@"); end > 0 {
		return best[:end]
	}
	return best
}

// isPlainer prefers system to __libc_system, and raise to gsignal.
func isPlainer(name, alias string) bool {
	if hidden, aliasHidden := strings.HasPrefix(name, "_"), strings.HasPrefix(alias, "_"); hidden != aliasHidden {
		return aliasHidden
	}
	// The one alias that is plain, short and long forgotten.
	return alias == "cfree" || len(name) < len(alias) && name != "cfree"
}

// isSanitizerSymbol knows a sanitizer's functions in C and in C++, and those with
// which it wraps the C library's. A regexp would add 260 KiB to every guest.
func isSanitizerSymbol(name string) bool {
	const digits = "0123456789"
	if mangled, ok := strings.CutPrefix(name, "_ZN"); ok && strings.IndexAny(mangled, digits) == 0 {
		name = strings.TrimLeft(mangled, digits)
	} else if strings.HasPrefix(name, "___") {
		name = name[1:]
	}
	return slices.ContainsFunc([]string{"__interceptor", "__sanitizer", "__asan", "__lsan", "__msan", "__tsan", "__ubsan"}, func(prefix string) bool {
		rest, ok := strings.CutPrefix(name, prefix)
		return ok && strings.IndexAny(rest, "_"+digits) == 0
	})
}

// isLinkedSanitizer tells whether an address is in a sanitizer's runtime, which
// clang links into the program.
func (m *module) isLinkedSanitizer(address uint64) bool {
	return m.hasSanitizer && slices.ContainsFunc(m.symbols, func(s elf.Symbol) bool {
		return address-s.Value < s.Size && (isSanitizerSymbol(s.Name) || strings.HasPrefix(s.Name, "_ZN6fuzzer"))
	})
}

// isLinkedLibrary tells whether a function of a static program is the C
// library's. Nothing records that, but linkers keep the order of their input:
// _start, the program's objects, and then the archive from the member that
// _start needs. Code that is cold or runs at start-up comes before all these.
func (m *module) isLinkedLibrary(address uint64, frame unwind.Frame) bool {
	start, library := m.addressOf("_start"), m.addressOf("__libc_start_main")
	switch {
	case start == 0 || library < start || frame.Function == "main":
		return false
	case address >= start:
		return address >= library || isStartUp(frame.Function)
	}
	// A cold part goes with the rest of its function.
	rest := m.addressOf(frame.Function)
	return frame.Line == 0 && (rest < start || rest >= library)
}
