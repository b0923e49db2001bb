package programs

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// Compile runs a script of builds on the host, where they are quick. It uses the
// image's own compiler, whose libraries the programs will meet.
func Compile(t *testing.T, b *fixture.Bundle, dir, script string) {
	t.Helper()
	const inImage = `mkdir -p "$0/programs" && mount --bind "$1" "$0/programs" && exec chroot "$0" sh -ec "cd /programs; $2"`
	fixture.OnHost(t, "unshare", "--mount", "sh", "-c", inImage, b.Rootfs, dir, script)
}

// BuildSanitized is a script that builds the programs of [Sanitizers] and [LeakChecks] with $cc.
const BuildSanitized = `
	for pair in asan:address lsan:leak tsan:thread ubsan:undefined; do $cc -g -fsanitize=${pair#*:} -o ${pair%:*} sanitized.c; done
	$cc -fsanitize=address -DOPTIONS='"exitcode=9:detect_leaks=1"' -s -o asks sanitized.c
`

// Caught is the line for a finding in sanitized.c, whose innermost function main has called.
func Caught(program, finding, function string) string {
	const place = ` at (/programs/)?sanitized\.c:\d+`
	return `csbx: "` + program + `" was caught by ` + finding + ` in ` + function + place + `( inside \w+)?, called from main` + place
}

const (
	overflow  = "AddressSanitizer: heap-buffer-overflow"
	leak      = "LeakSanitizer: detected memory leaks"
	race      = `csbx: "tsan" was caught by ThreadSanitizer: data race in (count|main) at (/programs/)?sanitized\.c:\d+`
	undefined = `csbx: "ubsan" was caught by UndefinedBehaviorSanitizer: \S+ \(signed integer overflow: .*\) at sanitized\.c:16`
	sanitize  = "/.csbx/run --sanitize "
)

// Sanitizers are for c-build.
func Sanitizers() []Case {
	const limited = `csbx: "[at]san" crashed: SIG.* \(.* address-space limit\); .* /.csbx/run --sanitize .*`
	return []Case{
		{"./asan", 0, "^$"},
		{"ASAN_OPTIONS=abort_on_error=1:detect_leaks=0 ./asan", 0, "^$"},
		{"./tsan", 0, "^$"},
		{sanitize + "./asan", 0, "^$"},
		{sanitize + "./asan overflow", 1, Caught("asan", overflow, "poke")},
		{"ASAN_OPTIONS=symbolize=0:log_path=/tmp/log:exitcode=7 " + sanitize + "./asan overflow", 7, Caught("asan", overflow, "poke")},
		{"ASAN_OPTIONS=abort_on_error=1:color=always " + sanitize + "./asan overflow", 134, Caught("asan", overflow, "poke")},
		{sanitize + "env TSAN_OPTIONS=symbolize=1 ./tsan race", 66, race},
		{"/.csbx/run ./ubsan undefined", 0, undefined},
		// A log is no finding.
		{"./asan overflow 2>/tmp/old; /.csbx/run cat /tmp/old", 0, "^$"},
		{sanitize + "./asan abort", 134, `csbx: "asan" crashed: SIGABRT \(an abort\) in main at sanitized\.c:\d+`},
		{sanitize + "./tsan abort", 134, `csbx: "tsan" crashed: SIGABRT \(an abort\) in main at sanitized\.c:\d+`},
		{"/.csbx/run ./asan", 134, limited},
		// Its signal differs between releases.
		{"/.csbx/run ./tsan; test $? -gt 128", 0, limited},

		// A leak check that is asked for is not passed over, and does not hang.
		{sanitize + "env ASAN_OPTIONS=detect_leaks=1 ./asan", 159, `csbx: "asan" .*; that starts a leak check, which needs the profile c-debug.*`},
		{"ASAN_OPTIONS=detect_leaks=true ./asan", 159, ""},
		{"LSAN_OPTIONS=detect_leaks=1:$LSAN_OPTIONS ./asan", 159, ""},
		{"cd /tmp; echo detect_leaks=1 >asan.options; ASAN_OPTIONS=include=%b.options /programs/asan", 159, ""},
		{"./asks", 159, ""},
		{"./lsan", 159, ""},
	}
}

// LeakChecks are for c-debug.
func LeakChecks() []Case {
	return []Case{
		{"./asan", 1, "80 byte.s. leaked"},
		{"./asks", 9, "80 byte.s. leaked"},
		{"ASAN_OPTIONS=detect_leaks=0 ./asan", 0, "^$"},
		{sanitize + "./asan", 1, Caught("asan", leak, "lose")},
		{sanitize + "--memory 512m --scratch ./lsan", 23, Caught("lsan", leak, "lose")},
		// Only --sanitize has what a debugger needs.
		{"/.csbx/run sh -c 'true & wait'", 159, "denied system call"},
	}
}
