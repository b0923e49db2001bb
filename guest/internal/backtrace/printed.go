package backtrace

import (
	"cmp"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// glibcSources start the names that a debugger has for glibc's files. A sanitizer prints
// those of the program with their whole paths.
var glibcSources = []string{
	"sysdeps", "assert", "csu", "debug", "elf", "io", "libio", "malloc", "misc", "nptl", "posix", "signal", "stdio-common", "stdlib", "string",
}

// Locate completes a stack that a tool has printed: it finds the frames that have only
// an offset, and tells the program's own from the rest. files has those modules that
// could be opened. One that is damaged leaves its frames as they are.
func Locate(stack []unwind.PrintedFrame, files map[string]io.ReaderAt) (trace unwind.Trace) {
	modules := map[string]*module{}
	for _, printed := range stack {
		m := modules[printed.Module]
		if m == nil {
			m = &module{Module: unwind.Module{Path: printed.Module}, file: files[printed.Module]}
			modules[m.Path] = m
		}
		for _, frame := range m.locate(printed) {
			// Only the C library is inside of these, whatever its files are called.
			if slices.Contains([]string{"abort", "raise", "__assert_fail"}, frame.Function) {
				frame.Library = cmp.Or(frame.Library, "libc.so.6")
				for i := range trace.Frames {
					trace.Frames[i].Library = cmp.Or(trace.Frames[i].Library, frame.Library)
				}
			}
			trace.Frames = append(trace.Frames, frame)
		}
		last := trace.Frames[len(trace.Frames)-1].Function
		if last == "main" || last == "LLVMFuzzerTestOneInput" || isStartUp(last) {
			break
		}
	}
	trace.Frames = trace.Frames[:min(len(trace.Frames), MaxFrames)]
	if own := slices.IndexFunc(trace.Frames, isOwn); own > 0 {
		trace.Call = trace.Frames[own-1].Function
		for _, wrapper := range []string{"___interceptor_", "__interceptor_", "__asan_", "__msan_", "__tsan_"} {
			trace.Call = strings.TrimPrefix(trace.Call, wrapper)
		}
	}
	return trace
}

// locate returns at least one frame.
func (m *module) locate(printed unwind.PrintedFrame) (frames []unwind.Frame) {
	frame := printed.Frame
	if frame.Library = m.libraryOfPrinted(frame); frame.Line == 0 {
		frame.File = ""
	}
	frames = []unwind.Frame{frame}
	if m.file == nil || frame.Line > 0 || frame.Library != "" {
		return frames
	}
	defer func() {
		if recover() != nil {
			m.file = nil
		}
	}()
	// An offset is the address that the linker gave.
	if m.loadWith(m.checkSize, m.loadSymbols, m.loadSource) != nil {
		m.file = nil
	} else if found, err := m.framesAt(printed.Offset); err == nil {
		// The tool's name for a function is the demangled one.
		outer := &found[len(found)-1]
		outer.Function = cmp.Or(frame.Function, outer.Function)
		frames = found
	}
	return frames
}

func (m *module) libraryOfPrinted(frame unwind.Frame) string {
	top, _, inDirectory := strings.Cut(strings.TrimLeft(frame.File, "./"), "/")
	switch {
	case m.isSystem():
		return path.Base(m.Path)
	case strings.HasPrefix(frame.File, "vg_replace_"):
		return "valgrind"
	case strings.HasPrefix(frame.Function, "fuzzer::"), strings.HasSuffix(frame.File, ".cpp.o") && frame.Line == 0:
		return "libclang_rt.a"
	case inDirectory && !path.IsAbs(frame.File) && slices.Contains(glibcSources, top):
		return "libc.so.6"
	}
	return libraryOfSource(frame.File)
}
