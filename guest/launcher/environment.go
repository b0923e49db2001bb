package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// environment is the command's, with room for changes.
var environment struct {
	list  [16 << 10]*byte
	count int
	text  [32 << 10]byte
	used  int
}

// adviseSanitizers returns env with the options without which a sanitizer would
// be killed by the policy that was bound last, or would crash with no verdict.
// What does not fit is left as it is.
func adviseSanitizers(env **byte) **byte {
	e := &environment
	for next := env; *next != nil; next = (**byte)(unsafe.Add(unsafe.Pointer(next), pointerSize)) {
		// Two variables may be added, and then comes nil.
		if e.count == len(e.list)-3 {
			return env
		}
		e.list[e.count] = *next
		e.count++
	}
	// AddressSanitizer reads these after ASAN_OPTIONS, which projects tend to replace.
	if !file.MayTrace {
		addOption("LSAN_OPTIONS", "detect_leaks=0")
	}
	if !file.MayFork {
		// Those of clang would start llvm-symbolizer to write a report.
		addOption("LSAN_OPTIONS", "external_symbolizer_path=")
		addOption("TSAN_OPTIONS", "external_symbolizer_path=")
	}
	// From LLVM 19 on they set RLIMIT_CORE to 1, at which the kernel pipes no core.
	addOption("LSAN_OPTIONS", "disable_coredump=0")
	addOption("TSAN_OPTIONS", "disable_coredump=0")
	var limit unix.Rlimit
	must("read a limit", syscall.SYS_PRLIMIT64, 0, unix.RLIMIT_AS, 0, address(&limit))
	if limit.Max != unix.RLIM_INFINITY {
		// It cannot start, and only a signal gets that explained.
		addOption("TSAN_OPTIONS", "abort_on_error=1")
	}
	return &e.list[0]
}

// addOption makes an option the last in a variable, where it wins.
func addOption(variable, option string) {
	e := &environment
	index, options, separator := e.count, "", ""
	for i := e.count - 1; i >= 0; i-- {
		if name, value, _ := cut(text(e.list[i]), '='); name == variable {
			index, options, separator = i, value, ":"
		}
	}
	start := e.used
	isLast := len(options) >= len(option) && options[len(options)-len(option):] == option
	if isLast || start+len(variable)+len(options)+len(option)+len("=:\x00") > len(e.text) {
		return
	}
	for _, part := range [...]string{variable, "=", options, separator, option, "\x00"} {
		e.used += copy(e.text[e.used:], part)
	}
	e.list[index], e.count = &e.text[start], max(e.count, index+1)
}
