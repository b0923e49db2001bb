package sanitizer

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/tap"
)

// gone is a pid that no process has.
const gone = 1 << 30

// findingsOf takes the writes of pid 7, with a | between them, and its status.
func findingsOf(writes string, fd, status uint32) (found []string) {
	w := &Watch{gate: &gate{programs: map[int]string{gone: "/w/a.out"}}, drain: func() {}, reporters: map[int]*reporter{}, flushing: true}
	w.found = func(f Finding) {
		text := fmt.Sprintf("%s: %s: %s %s %d", f.Command, f.Tool, f.Kind, f.Address, f.ExitStatus)
		for _, frame := range f.Stack {
			text += fmt.Sprintf(" [%s %s:%d %s+%x]", frame.Function, frame.File, frame.Line, frame.Module, frame.Offset)
		}
		found = append(found, strings.Join(strings.Fields(strings.NewReplacer(" :0", "", " +0]", "]", "+0]", "]").Replace(text)), " "))
	}
	for text := range strings.SplitSeq(writes, "|") {
		w.Handle(tap.Call{Number: unix.SYS_WRITE, First: fd, PID: gone, LocalPID: 7, Command: "a.out", Text: text})
	}
	w.Handle(tap.Call{Number: unix.SYS_EXIT_GROUP, First: status, PID: gone})
	w.Flush()
	return found
}

var reports = map[string]struct {
	writes string
	status uint32
	want   string
}{
	"the summary has the kind, and only the first stack counts": {
		"==7==ERROR: AddressSanitizer: attempting double-free on 0x6020 in thread T0:\n|" +
			"    #0 0x7f in free (/w/a.out+0xcc) (BuildId: 5a)\n    #1 0x55 in f(int, char const*) /my files/a.c:15:50\n\n|    #0 0x55 in g /a.c:1\n|" +
			"SUMMARY: AddressSanitizer: double-free /a.c:15 in f\n|==7==ABORTING\n",
		1, "a.out: AddressSanitizer: double-free 1 [free /w/a.out+cc] [f(int, char const*) /my files/a.c:15]",
	},
	"no summary, no symbolizer, and the program's name": {
		"==a.out==7==ERROR: AddressSanitizer: SEGV on unknown address 0x000000000010 (pc 0x55)\n|    #0 0x55  (/w/a.out+0x12)\n|    #1 0x0  (<unknown module>)\n",
		42, "a.out: AddressSanitizer: SEGV 0x10 42 [ /w/a.out+12] []",
	},
	"a leak": {
		"==7==ERROR: LeakSanitizer: detected memory leaks\n|    #0 0x7f in malloc ../asan.cpp:69\n|SUMMARY: AddressSanitizer: 80 byte(s) leaked\n",
		23, "a.out: LeakSanitizer: detected memory leaks 23 [malloc ../asan.cpp:69]",
	},
	"races": {
		"WARNING: ThreadSanitizer: data race (pid=7)\n|    #0 count a.c:13:35 (a.out+0xe6)\n|SUMMARY: ThreadSanitizer: data race a.c:13\n|" +
			"WARNING: ThreadSanitizer: lock-order-inversion (potential deadlock) (pid=7)\n|    #0 <null> <null> (a.out+0xe7)\n",
		66, "a.out: ThreadSanitizer: data race 0 [count a.c:13 /w/a.out+e6]\na.out: ThreadSanitizer: lock-order-inversion 66 [ /w/a.out+e7]",
	},
	"undefined behaviour, in colour": {
		"\x1b[1ma.c:16:34:\x1b[1m\x1b[31m runtime error: \x1b[1m\x1b[0m\x1b[1mdivision by zero\x1b[0m\n", 0, "a.out: UndefinedBehaviorSanitizer: undefined-behavior 0 [ a.c:16]",
	},
	"libFuzzer": {
		"==7== ERROR: libFuzzer: timeout after 3 seconds\n|    #0 0x55 in spin /a.c:2\n|SUMMARY: libFuzzer: timeout\n", 70, "a.out: libFuzzer: timeout 70 [spin /a.c:2]",
	},
	"valgrind": {
		"==7== Command: ./plain x\n|==7== Invalid write of size 1\n|==7==    at 0x10: poke (a.c:15)\n|==7==    by 0x48: ??? (in /lib/libz.so)\n|" +
			"==7==  Address 0x4 is 0 bytes after a block\n|==7==    at 0x48: malloc (vg_replace_malloc.c:4)\n",
		0, "plain: valgrind: Invalid write 0 [poke a.c:15] [ /lib/libz.so]",
	},

	"another process's report":      {"==17==ERROR: AddressSanitizer: SEGV on\n    #0 0x55 in f /a.c:1\nSUMMARY: AddressSanitizer: SEGV\n", 1, ""},
	"another's race":                {"WARNING: ThreadSanitizer: data race (pid=8)\n|    #0 f a.c:1 (a.out+0x1)\n", 1, ""},
	"a log with undefined behavior": {"a.c:1:2: runtime error: division by zero\nFAILED\n", 1, ""},
	"an interpreter's error":        {"a.lua:1: runtime error: no such field\n", 1, ""},
	"a tool that cannot start":      {"==7==ERROR: ThreadSanitizer: out of memory: failed to allocate\n", 66, ""},
}

func TestReports(t *testing.T) {
	for name, tc := range reports {
		if got := strings.Join(findingsOf(tc.writes, 2, tc.status), "\n"); got != tc.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, tc.want)
		}
	}
	if got := findingsOf("a.c:1:2: runtime error: division by zero\n", 1, 0); got != nil {
		t.Errorf("a line on stdout, as from grep, gives %q", got)
	}
}

func TestAFloodKeepsItsLastFinding(t *testing.T) {
	flood := strings.Repeat("a.c:1:2: runtime error: x\n|", 1000) + "==7==ERROR: AddressSanitizer: SEGV\n|    #0 0x1 in f /a.c:1\n|" + strings.Repeat("    #1 0x1 in f /a.c:1\n|", 1000)
	got := findingsOf(flood, 2, 1)
	if last := got[len(got)-1]; len(got) != maxFindings || !strings.Contains(last, "SEGV 1") || strings.Count(last, "[") != maxFrames {
		t.Errorf("got %d, and then %s", len(got), last)
	}
}

func FuzzReports(f *testing.F) {
	for _, tc := range reports {
		f.Add(tc.writes)
	}
	f.Fuzz(func(t *testing.T, writes string) {
		if got := findingsOf(writes, 2, 1); len(got) > maxFindings {
			t.Errorf("got %d findings", len(got))
		}
	})
}
