package events

import (
	"os"
	"slices"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestParseSeccomp(t *testing.T) {
	const start = `audit(1.5:2): auid=4294967295 uid=0 gid=0 ses=4294967295 subj=unconfined pid=70 `
	for record, want := range map[string][2]string{
		`comm="a.out" exe="/a.out" sig=31 arch=c000003e syscall=101 compat=0 ip=0x1 code=0x80000000`: {"a.out", "ptrace"},
		`comm="abcd" exe="/a" sig=31 arch=40000003 syscall=20 compat=1 ip=0x1 code=0x80000000`:       {"abcd", "getpid (i386)"},
		`comm=61207069643D31 exe="/a" sig=31 arch=c000003e syscall=1073741863 code=0x80000000`:       {"a pid=1", "getpid (x32)"},
		`comm="a" exe="/a" sig=31 arch=c000003e syscall=400 code=0x0`:                                {"a", "number 400"},
		`comm="logged" exe="/a" sig=0 arch=c000003e syscall=101 code=0x7ffc0000`:                     {},
	} {
		event, ok := parseSeccomp(start + record)
		if got := [2]string{event.Command, event.Detail}; got != want || ok != (event.PID == 70) {
			t.Errorf("%s: got %+v", record, event)
		}
	}
}

func TestParseKernelRecord(t *testing.T) {
	for record, want := range map[string]protocol.Event{
		"3,9,1,-;Memory cgroup out of memory: Killed process 8 (a) b) total-vm:9kB, anon-rss:1kB\n": {Kind: protocol.EventOOM, PID: 8, Command: "a) b"},
		"3,9,1,-;Out of memory: Killed process 8 (cc1) total-vm:9kB\n SUBSYSTEM=x\n":                {Kind: protocol.EventOOM, PID: 8, Command: "cc1"},
		`6,9,1,-;CPU Watchdog Timeout (soft): "\x1b[1][5]` + "\n":                                   {Kind: protocol.EventCPUTime, PID: 5, Command: "\"\x1b[1]"},
		"12,9,1,-;CPU Watchdog Timeout (soft): written by a process[5]\n":                           {},
		"6,9,1,-;a: CPU Watchdog Timeout (soft): x[5]\n":                                            {},
	} {
		if got, ok := parseKernelRecord(record); got != want || ok != (want.PID != 0) {
			t.Errorf("%q: got %+v", record, got)
		}
	}
}

// gone is a pid that no process can have.
const gone = 1 << 23

func TestEventsGoToTheirOwnContainerOnceAndBounded(t *testing.T) {
	w := &Watcher{watches: map[*Watch]bool{}, lineage: lineage{forks: &source{closed: true}, cgroups: map[int]string{gone: "/pod/a", gone + 1: "/pod/ab/child"}}}
	got := map[string][]int{}
	for _, cgroup := range []string{"/pod/a", "/pod/ab"} {
		emit := func(event protocol.Event) { got[cgroup] = append(got[cgroup], event.PID) }
		w.watches[&Watch{target: Target{Cgroup: cgroup, Emit: emit}, seen: map[protocol.Event]bool{}, counts: map[protocol.EventKind]int{}}] = true
	}
	for i := range 1000 {
		w.route(protocol.Event{Kind: protocol.EventSyscall, PID: gone, Detail: "ptrace"})
		w.route(protocol.Event{Kind: protocol.EventSyscall, PID: gone + 1, Detail: callName(0, int32(i))})
		w.route(protocol.Event{Kind: protocol.EventOOM, PID: os.Getpid()})
	}
	if !slices.Equal(got["/pod/a"], []int{gone}) || !slices.Equal(got["/pod/ab"], slices.Repeat([]int{gone + 1}, maxEventsPerKind)) {
		t.Errorf("got %v", got)
	}
}
