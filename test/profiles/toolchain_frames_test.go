package profiles

import (
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/profiles/programs"
)

// The gcc image has its C++ library and headers in /usr/local, beside the user's own.
func TestAToolchainInUsrLocalIsNotTheProgram(t *testing.T) {
	b := confine(t, fixture.New(t, fixture.GCC, "sleep", "86400"), "c-build")
	dir := programs.Mount(t, b)
	fixture.WriteFile(t, filepath.Join(b.Rootfs, "usr/local/include/c++/14.2.0/vector"),
		"void _ZSt20__throw_length_errorPKc(const char *);\nstatic void reserve(void) { _ZSt20__throw_length_errorPKc(\"\"); }\n", 0o644)
	fixture.WriteFile(t, filepath.Join(dir, "mine.c"), "#include <c++/14.2.0/vector>\nvoid grow(void) { reserve(); }\n", 0o644)
	fixture.WriteFile(t, filepath.Join(dir, "user.c"), "void grow(void);\nint main(void) { grow(); }\n", 0o644)
	compile(t, b, dir, `lib=/usr/local/lib64; mkdir -p $lib; cp /usr/lib/x86_64-linux-gnu/libstdc++.so.6 $lib
		gcc -g -shared -fPIC -o $lib/libmine.so mine.c $lib/libstdc++.so.6 -Wl,-rpath,$lib
		gcc -g -o /usr/local/bin/user user.c -L$lib -lmine -Wl,-rpath,$lib`)
	b.Start()
	programs.Check(t, b, []programs.Case{{
		Command: "/.csbx/run /usr/local/bin/user", Status: 134,
		Stderr: `csbx: "user" crashed: SIGABRT \(an abort\) in grow at mine.c:2 inside \S+, called from main at user.c:2`,
	}})
}
