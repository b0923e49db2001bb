package toolchains

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/profiles/programs"
)

const buildTools = `
	gcc -g -o plain sanitized.c; gcc --coverage -o covered sanitized.c
	gcc -g -fsanitize=address -static-libasan -o static sanitized.c
	clang -g -fsanitize=address -shared-libasan -Wl,-rpath,$(dirname $(clang -print-file-name=libclang_rt.asan-x86_64.so)) -o shared sanitized.c
	clang -g -fsanitize=memory -o msan sanitized.c
	clang -g -fsanitize=fuzzer,address -o libfuzzer fuzzed.c
	AFL_USE_ASAN=1 afl-clang-fast -g -DMAIN -o afl fuzzed.c
	mkdir seeds; echo -n a >seeds/a
`

// underBuild are the tools that need no more than c-build.
var underBuild = []programs.Case{
	{Command: "./covered && gcov -t covered-sanitized.gcda >&2", Stderr: `10: +14:void \*lose`},
	{Command: "/.csbx/run --sanitize ./static overflow", Status: 1, Stderr: programs.Caught("static", "AddressSanitizer: heap-buffer-overflow", "poke")},
	{Command: "/.csbx/run --sanitize ./shared overflow", Status: 1, Stderr: programs.Caught("shared", "AddressSanitizer: heap-buffer-overflow", "poke")},
	{Command: "./static && ./shared && ./msan", Stderr: "^$"},
	{Command: "/.csbx/run --sanitize ./msan uninitialized", Status: 1, Stderr: programs.Caught("msan", "MemorySanitizer: use-of-uninitialized-value", "peek")},
	{Command: "/.csbx/run ./msan", Status: 134, Stderr: "address-space limit"},

	{Command: "valgrind -q ./plain", Stderr: "^$"},
	{Command: "/.csbx/run valgrind --error-exitcode=5 ./plain overflow", Status: 5, Stderr: programs.Caught("plain", "valgrind: Invalid write", "poke")},
	{Command: "/.csbx/run valgrind ./plain null", Status: 139, Stderr: `csbx: "plain" crashed: SIGSEGV at address 0x0 \(a null pointer\) in poke at sanitized.c:15, called from main .*report\)`},

	{Command: "./libfuzzer -runs=0", Stderr: "Done . runs"},
	{Command: "./libfuzzer -runs=0 -detect_leaks=1", Status: 159},
	{Command: "/.csbx/run --sanitize --scratch ./libfuzzer -seed=1", Status: 1, Stderr: `csbx: "libfuzzer" was caught by AddressSanitizer: heap-buffer-overflow in LLVMFuzzerTestOneInput at fuzzed.c:7`},
	// The variable only ends it at its first crash.
	{Command: "AFL_BENCH_UNTIL_CRASH=1 afl-fuzz -s 1 -t 5000 -V 300 -i seeds -o /tmp/afl ./afl >&2; ls /tmp/afl/default/crashes >&2", Stderr: "id:000000,sig:06"},

	{Command: "/.csbx/run strace true", Status: 159},
}

// debuggers are for c-debug.
func debuggers() (cases []programs.Case) {
	for _, prefix := range []string{"", "/.csbx/run --sanitize --wall-clock 5m "} {
		cases = append(cases,
			programs.Case{Command: prefix + "gdb -batch -ex run -ex 'print index' --args ./plain null >&2", Stderr: `(?s)SIGSEGV.*poke .*\$1 = 0`},
			programs.Case{Command: prefix + "strace -f ./plain", Stderr: `(?s)execve\("./plain".*exited with 0`},
			programs.Case{Command: prefix + "ltrace -e malloc ./plain", Stderr: `(?s)malloc\(8\).*exited \(status 0\)`})
	}
	return cases
}

func TestToolbox(t *testing.T) {
	for _, release := range []string{"bookworm", "trixie"} {
		for profile, of := range map[string]struct{ sanitizers, others []programs.Case }{
			"c-build": {programs.Sanitizers(), underBuild},
			"c-debug": {programs.LeakChecks(), debuggers()},
		} {
			t.Run(release+"/"+profile, func(t *testing.T) {
				b := fixture.New(t, fixture.Image("tools-"+release), "sleep", "86400")
				b.Flags = []string{"--profile", profile}
				dir := programs.Mount(t, b)
				programs.Compile(t, b, dir, buildTools)
				b.Start()
				for _, compiler := range []string{"gcc", "clang"} {
					t.Run(compiler, func(t *testing.T) {
						programs.Compile(t, b, dir, "cc="+compiler+programs.BuildSanitized)
						programs.Check(t, b.In(t), of.sanitizers)
					})
				}
				t.Run("others", func(t *testing.T) { programs.Check(t, b.In(t), of.others, "--wall-clock", "30m") })
			})
		}
	}
}
