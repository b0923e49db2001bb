package backtrace

import (
	"testing"

	"github.com/csbx/csbx/guest/internal/unwind"
)

func TestWhoseLibrary(t *testing.T) {
	for file, want := range map[string]bool{
		"/usr/lib/x86_64-linux-gnu/libz.so.1":                  true,
		"/lib64/ld-linux-x86-64.so.2":                          true,
		"/usr/local/lib64/libstdc++.so.6.0.33":                 true,
		"/usr/local/lib64/libgcc_s.so.1":                       true,
		"/usr/local/lib64/libubsan.so.1.0.0":                   true,
		"/opt/rh/gcc-toolset-13/root/usr/lib64/libgomp.so.1":   true,
		"/opt/llvm/lib/libc++abi.so.1.0":                       true,
		"/opt/llvm/lib/libclang_rt.ubsan_standalone-x86_64.so": true,
		"/opt/glibc/lib/libc-2.31.so":                          true,
		"/nix/store/abc-musl-1.2/lib/ld-musl-x86_64.so.1":      true,
		"/usr/local/lib/libmine.so":                            false,
		"/usr/local/lib64/libc-utils.so":                       false,
		"/usr/local/lib/libmath.so.1":                          false,
		"/usr/local/bin/libc":                                  false,
		"/opt/app/bin/server":                                  false,
		"/library/build/libparse.so":                           false,
	} {
		if m := (module{Module: unwind.Module{Path: file}}); m.isSystem() != want {
			t.Errorf("%s is the system's: got %t", file, !want)
		}
	}
}

func TestWhoseSource(t *testing.T) {
	for file, want := range map[string]string{
		"/usr/include/x86_64-linux-gnu/bits/string_fortified.h":          "string_fortified.h",
		"/usr/local/include/c++/14.2.0/bits/stl_vector.h":                "stl_vector.h",
		"/opt/llvm/include/c++/v1/vector":                                "vector",
		"/usr/local/lib/gcc/x86_64-linux-gnu/14.2.0/include/avxintrin.h": "avxintrin.h",
		"/usr/lib/llvm-14/lib/clang/14.0.6/include/emmintrin.h":          "emmintrin.h",
		"/opt/conda/x86_64-conda-linux-gnu/sysroot/usr/include/stdio.h":  "stdio.h",
		"/usr/src/gcc/libstdc++-v3/libsupc++/vterminate.cc":              "libstdc++.a",
		"../../../libgcc/unwind.inc":                                     "libgcc.a",
		"/usr/local/include/mine.h":                                      "",
		"/usr/src/app/include/c++/mine.h":                                "",
		"/opt/app/src/main.c":                                            "",
		"main.c":                                                         "",
	} {
		if got := libraryOfSource(file); got != want {
			t.Errorf("%s: got %q, want %q", file, got, want)
		}
	}
}

func TestWhoseSymbol(t *testing.T) {
	for name, want := range map[string]string{
		"_ZN9__gnu_cxx27__verbose_terminate_handlerEv": "libstdc++.a", "_ZNKSt6vectorIiSaIiEE14_M_range_checkEm": "libstdc++.a",
		"__cxa_throw": "libstdc++.a", "_Unwind_Resume": "libgcc.a", "_ZN5Stack3popEv": "", "_Z5parsev": "", "main": "",
	} {
		if got := archiveOfSymbol(name); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}
