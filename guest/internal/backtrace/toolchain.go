package backtrace

import (
	"path"
	"slices"
	"strings"
)

// A toolchain may be installed anywhere: the gcc image has its own in /usr/local,
// beside what users install. So its parts are known by their names.

// runtimeLibraries are those of the C library, GCC and LLVM.
var runtimeLibraries = []string{
	"ld", "libc", "libm", "libmvec", "libdl", "librt", "libpthread", "libresolv",
	"libstdc++", "libgcc_s", "libgomp", "libatomic", "libitm", "libssp", "libquadmath", "libgfortran", "libobjc",
	"libasan", "libhwasan", "liblsan", "libtsan", "libubsan",
	"libc++", "libc++abi", "libunwind", "libomp", "libiomp5", "libclang_rt",
}

// toolchainHeaders are patterns for the directories of a toolchain's headers.
var toolchainHeaders = []string{
	"usr/include", "include/c++/[0-9]*", "include/c++/v1",
	"gcc/*/[0-9]*/include", "gcc/*/[0-9]*/include-fixed", "gcc-cross/*/[0-9]*/include", "clang/[0-9]*/include",
	"*-linux-gnu/include", "*-linux-musl/include", "musl/include", "*-glibc-[0-9]*/include",
}

// toolchainSources are the directories of the runtimes that a program may link statically.
var toolchainSources = []struct{ dir, archive string }{
	{"libstdc++-v3", "libstdc++.a"}, {"libgcc", "libgcc.a"}, {"libgomp", "libgomp.a"}, {"libsanitizer", "libsanitizer.a"},
	{"libcxx/src", "libc++.a"}, {"libcxxabi/src", "libc++abi.a"}, {"compiler-rt/lib", "libclang_rt.a"},
}

// isSystemLibrary tells whether a file is a library of the distribution's, or of a toolchain's.
func isSystemLibrary(file string) bool {
	dir, name := path.Split(file)
	if !strings.Contains(name, ".so") {
		return false
	}
	top, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(dir, "/usr"), "/"), "/")
	if slices.Contains([]string{"lib", "lib32", "lib64", "libx32", "libexec"}, top) {
		return true
	}
	stem, _, _ := strings.Cut(name, ".")
	// A version or an architecture may follow, as in libc-2.31.so and ld-musl-x86_64.so.1.
	if base, rest, ok := strings.Cut(stem, "-"); ok && (base == "ld" || strings.IndexAny(rest, "0123456789") == 0) {
		stem = base
	}
	return slices.Contains(runtimeLibraries, stem)
}

// libraryOfSource names the header or archive, if a source file is a toolchain's.
// Headers have templates, and inline wrappers such as those of _FORTIFY_SOURCE.
func libraryOfSource(file string) string {
	if slices.ContainsFunc(toolchainHeaders, func(dir string) bool { return isBelow(file, dir) }) {
		return path.Base(file)
	}
	for _, source := range toolchainSources {
		if isBelow(file, source.dir) {
			return source.archive
		}
	}
	return ""
}

// isBelow tells whether some consecutive directories above a file match a pattern.
func isBelow(file, pattern string) bool {
	dirs, depth := strings.Split(path.Dir(file), "/"), strings.Count(pattern, "/")+1
	for start := range len(dirs) - depth + 1 {
		if matches, _ := path.Match(pattern, strings.Join(dirs[start:start+depth], "/")); matches { // The patterns are well formed.
			return true
		}
	}
	return false
}

// archiveOfSymbol names the runtime that a function with no source is from, if its
// name is reserved for one: std, __gnu_cxx and __cxxabiv1, or the ABI's own functions.
func archiveOfSymbol(name string) string {
	if strings.HasPrefix(name, "_Unwind_") {
		return "libgcc.a"
	}
	reserved := []string{"_ZSt", "_ZNS", "_ZNKS", "_ZN9__gnu_cxx", "_ZNK9__gnu_cxx", "_ZN10__cxxabiv1", "__cxa_", "__gxx_"}
	if slices.ContainsFunc(reserved, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
		return "libstdc++.a"
	}
	return ""
}
