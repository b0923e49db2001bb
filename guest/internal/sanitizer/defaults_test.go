package sanitizer

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/unit"
)

func TestADefaultGivesWay(t *testing.T) {
	const asan, afl = "libasan.so.8|", "__AFL_SHM_ID=1|"
	for _, tc := range []struct {
		file, environ, cmdline, strings string
		limited, applies                bool
	}{
		{file: NoLeakCheck, strings: asan, applies: true},
		{file: NoLeakCheck, environ: "ASAN_OPTIONS=detect_leaks=false:verbosity=1|MY_ASAN_OPTIONS=detect_leaks=1", applies: true},
		{file: NoLeakCheck, environ: "ASAN_OPTIONS=suppressions='a b', detect_leaks=yes"},
		{file: NoLeakCheck, environ: "UBSAN_OPTIONS=detect_leaks=1"},
		{file: NoLeakCheck, cmdline: "fuzzer|-detect_leaks=1|"},
		{file: NoLeakCheck, strings: "\x01\xffexitcode=9:detect_leaks=1|"},
		{file: NoLeakCheck, strings: "Has no effect if detect_leaks=1, or|detect_leaks=%d|AddressSanitizer|LeakSanitizer|__lsan_do_leak_check|", applies: true},
		{file: NoLeakCheck, strings: "liblsan.so.0|"},
		{file: NoLeakCheck, strings: "LeakSanitizer|"},
		{file: NoLeakCheck, strings: asan + "__lsan_do_leak_check|"},
		{file: NoLeakCheck, strings: asan + "__lsan_do_recoverable_leak_check|LLVMFuzzerTestOneInput|", applies: true},
		{file: NoSymbolizer, applies: true},
		{file: NoSymbolizer, environ: "ASAN_SYMBOLIZER_PATH=/bin/s"},
		{file: KeepCores, environ: "TSAN_OPTIONS=disable_coredump=1"},
		{file: AbortAtLimit, strings: asan},
		{file: AbortAtLimit, strings: "UndefinedBehaviorSanitizer|", limited: true},
		{file: AbortAtLimit, strings: "MemorySanitizer|", limited: true, applies: true},
		{file: ForAFL},
		{file: ForAFL, environ: afl, strings: "abort_on_error=0|", applies: true},
		{file: ForAFL, environ: afl + "ASAN_OPTIONS=handle_segv=1"},
	} {
		raw := func(text string) string { return strings.ReplaceAll(text, "|", "\x00") }
		p := process{
			options: askedBy(raw(tc.environ), raw(tc.cmdline)), program: readProgram(strings.NewReader(raw(tc.strings))),
			fuzzed: strings.HasPrefix(tc.environ, afl), addressSpace: unix.RLIM_INFINITY,
		}
		if tc.limited {
			p.addressSpace = 4 << 30
		}
		if p.applies(tc.file) != tc.applies {
			t.Errorf("wrong for %+v", tc)
		}
	}
}

func TestAWorkloadNamesOnlyFilesThatItCouldRead(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("it takes root to open files as another user")
	}
	outside := t.TempDir()
	dir := outside + "/root"
	unit.Check(t, os.Mkdir(dir, 0o755))
	for name, mode := range map[string]os.FileMode{"root/public": 0o644, "root/private": 0o600, "outside": 0o644} {
		unit.Check(t, os.WriteFile(outside+"/"+name, []byte("x"), mode))
	}
	unit.Check(t, os.Symlink(outside+"/outside", dir+"/link"))
	unit.Check(t, unix.Mkfifo(dir+"/fifo", 0o666))
	top, err := os.Open(dir)
	unit.Check(t, err)
	defer top.Close()
	for name, want := range map[string]bool{"/public": true, "/private": false, "/../outside": false, "/link": false, "/fifo": false, "/": false} {
		file := (&root{dir: top}).openFor(user{1000, 1000}, name)
		if file.Close(); (file != nil) != want {
			t.Errorf("%s opens: %t", name, !want)
		}
	}
	var stat unix.Stat_t
	unit.Check(t, unix.Stat(dir+"/public", &stat))
	if (&root{dir: top, gated: stat.Dev}).openRegular("/public") != nil {
		t.Error("a default opens")
	}
}

func FuzzProgram(f *testing.F) {
	f.Add("\x7fELF" + strings.Repeat("\x00", 28) + "\x40" + strings.Repeat("\x00", 23) + "\x01" + strings.Repeat("\x00", 7) + "\x01\x00\x00\x00" + strings.Repeat("\x00", 28) + "\xff" + strings.Repeat("\x00", 23) + "detect_leaks=1\x00")
	f.Fuzz(func(t *testing.T, file string) {
		if p := readProgram(dataOf(strings.NewReader(file))); len(p.options) > maxOptions+1 {
			t.Errorf("it keeps %d options", len(p.options))
		}
	})
}
