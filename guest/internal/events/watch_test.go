package events

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/tap"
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
		if got, ok := parseKernelMessage(kernelMessage(record)); got != want || ok != (want.PID != 0) {
			t.Errorf("%q: got %+v", record, got)
		}
	}
}

func TestOnlyTheWholeVMsMemoryIsTheCeiling(t *testing.T) {
	const start = "constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=job,mems_allowed=0,"
	for scope, want := range map[string]bool{"oom_memcg=/csbx": true, "global_oom": true, "oom_memcg=/csbx/job": false, "oom_memcg=/csbx/job/csbx": false} {
		if got := isCeiling(start + scope + ",task_memcg=/csbx/job,task=a,global_oom,pid=7,uid=0"); got != want {
			t.Errorf("%s: got %t", scope, got)
		}
	}
}

// gone is a pid that no process can have.
const gone = 1 << 23

// watchAll watches each cgroup, as a run of the one before if it lies in that. The
// process gone+i was in cgroups[i], and its events come to got[i].
func watchAll(t *testing.T, cgroups ...cgroup.Dir) (w *Watcher, got [][]protocol.Event) {
	w, got = New(), make([][]protocol.Event, len(cgroups))
	w.lineage.forks = &source{closed: true}
	var last *Watch
	for i, dir := range cgroups {
		target := Target{Cgroup: dir, Disks: map[string]string{fmt.Sprint("loop", i): "/data"}, Emit: func(e protocol.Event) { got[i] = append(got[i], e) }}
		if last != nil && last.target.Cgroup.Contains(dir) {
			target.Parent, target.Run = last, i
		}
		var err error
		if last, err = w.Add(target); err != nil {
			t.Fatal(err)
		}
		last.Adopt(gone + i)
	}
	return w, got
}

func TestEventsGoToTheirOwnContainerOnceAndBounded(t *testing.T) {
	w, got := watchAll(t, "/pod/a", "/pod/ab")
	for i := range 1000 {
		w.route(protocol.Event{Kind: protocol.EventSyscall, PID: gone, Detail: "ptrace"})
		w.route(protocol.Event{Kind: protocol.EventSyscall, PID: gone + 1, Detail: callName(0, int32(i))})
		w.route(protocol.Event{Kind: protocol.EventOOM, PID: os.Getpid()})
	}
	if len(got[0]) != 1 || len(got[1]) != maxEventsPerKind || slices.ContainsFunc(got[1], func(e protocol.Event) bool { return e.PID != gone+1 }) {
		t.Errorf("got %v", got)
	}
}

func TestTheKernelsLogReachesARunAndThoseAroundIt(t *testing.T) {
	const box = cgroup.Root + "/csbx/absent"
	for message, want := range map[string]protocol.Event{
		fmt.Sprintf("Out of memory: Killed process %d (cc1) total-vm:9kB", gone+1): {Kind: protocol.EventOOM, PID: gone + 1, Command: "cc1", Run: 1},
		refusedFork + "/csbx/absent/outer/csbx-main":                               {Kind: protocol.EventPids, Run: 1},
		"I/O error, dev loop1, sector 8":                                           {Kind: protocol.EventDiskFull, Detail: "/data", Run: 1},
	} {
		w, got := watchAll(t, box, box+"/outer", box+"/outer/inner", box+"-too")
		w.handleKernelRecord([]byte("3,9,1,-;" + message + "\n"))
		if one := []protocol.Event{want}; !slices.Equal(got[0], one) || !slices.Equal(got[1], one) || len(got[2])+len(got[3]) > 0 {
			t.Errorf("%s: got %v", message, got)
		}
	}
}

func TestADeniedCallWithNoCoreIsReportedAtTheEnd(t *testing.T) {
	w, got := watchAll(t, "/box")
	c := w.watchOf(gone)
	c.target.Crashes, c.tapped = true, &tapped{}
	c.handleCall(tap.Call{Number: unix.SYS_PRCTL, First: unix.PR_SET_MM, PID: gone})
	c.handleCall(tap.Call{Number: unix.SYS_PRCTL, First: unix.PR_SET_DUMPABLE, PID: gone + 1})
	w.deny(protocol.Event{Kind: protocol.EventSyscall, PID: gone, Detail: "prctl"})
	if len(got[0]) > 0 {
		t.Error("it did not wait for its core")
	}
	if c.finishCrashes(); len(got[0]) != 1 || got[0][0].Fault == nil || got[0][0].Argument != "PR_SET_MM" {
		t.Errorf("got %v", got)
	}
}
