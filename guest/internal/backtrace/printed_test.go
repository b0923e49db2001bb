package backtrace

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/csbx/csbx/guest/internal/unwind"
)

func TestWhoseFramesAToolHasPrinted(t *testing.T) {
	at := func(function, file string) unwind.PrintedFrame {
		return unwind.PrintedFrame{Frame: unwind.Frame{Function: function, File: file, Line: 1}}
	}
	in := func(function, module string) unwind.PrintedFrame {
		return unwind.PrintedFrame{Frame: unwind.Frame{Function: function}, Module: module, Offset: 16}
	}
	for want, stack := range map[string][]unwind.PrintedFrame{
		"malloc [f main]":            {at("__interceptor_malloc", "../src/libsanitizer/asan/a.cpp"), at("f", "/w/stdlib/a.c"), at("main", "/w/a.c"), in("_start", "/w/a")},
		"puts [main]":                {at("strlen", "vg_replace_strmem.c"), at("puts", "libio/ioputs.c"), at("main", "a.c")},
		"abort [f]":                  {at("kill", "pthread_kill.c"), at("abort", "abort.c"), at("f", "a.c"), in("", "/lib/libc.so.6")},
		" [LLVMFuzzerTestOneInput]":  {in("fuzzer::Print()", "/w/a"), in("", "/lib/libc.so.6"), at("LLVMFuzzerTestOneInput", "/w/a.c"), in("main", "/w/a")},
		" [from-a-damaged-file too]": {in("from-a-damaged-file", "/w/a"), in("too", "/w/a")},
	} {
		trace := Locate(stack, map[string]io.ReaderAt{"/w/a": strings.NewReader("\x7fELF")})
		var own []string
		for _, frame := range trace.Frames {
			if isOwn(frame) {
				own = append(own, frame.Function)
			}
		}
		if got := fmt.Sprint(trace.Call, " ", own); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
