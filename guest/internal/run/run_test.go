package run

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/pkg/protocol"
)

// nestable lets a run start others.
func nestable() *protocol.Confinement {
	p := profile()
	p.StepDown = p.Workload
	return p
}

func TestWhatEndsAContainer(t *testing.T) {
	const late = `$r --wall-clock 10ms sleep 86400; `
	for name, tc := range map[string]struct {
		script             string
		wallClock, cpuTime time.Duration
		status, endedBy    int
		events             []string
	}{
		"its command":           {script: "exit 3", wallClock: time.Hour, cpuTime: time.Hour, status: 3},
		"its wall clock":        {script: "sleep 86400", wallClock: 50 * time.Millisecond, status: 137, events: []string{"0 wall-clock-limit 50ms"}},
		"a process's CPU time":  {script: "exec " + spin, cpuTime: 100 * time.Millisecond, status: 152, events: []string{"0 cpu-time-limit"}},
		"a status passed on":    {script: late + "exit $?", status: 137, endedBy: 1, events: []string{"1 wall-clock-limit --wall-clock 10ms"}},
		"a status of its own":   {script: late + "exit 3", status: 3, events: []string{"1 wall-clock-limit --wall-clock 10ms"}},
		"a later run":           {script: late + "$r true; exit 137", status: 137, events: []string{"1 wall-clock-limit --wall-clock 10ms"}},
		"the innermost run":     {script: "$r $r " + late, status: 137, endedBy: 3, events: []string{"3 wall-clock-limit --wall-clock 10ms"}},
		"an outer run's limits": {script: "$r --cpu-time 200ms $r " + spin, status: 137, endedBy: 1, events: []string{"1 cpu-time-limit --cpu-time 200ms"}},
	} {
		t.Run(name, func(t *testing.T) {
			p := nestable()
			p.WallClock, p.CPUTime = tc.wallClock, tc.cpuTime
			c := create(t, p, tc.script)
			if exit := c.run(); exit.Status != tc.status || exit.EndedBy != tc.endedBy || !slices.Equal(c.events, tc.events) {
				t.Errorf("got %+v with %q, after %q", exit, c.events, &c.output)
			}
		})
	}
}

func TestRunsInsideOneAnother(t *testing.T) {
	c := create(t, nestable(), `$r --output 1k $r --output 2k true; `+strings.Repeat("$r ", maxDepth)+`echo deep; `+strings.Repeat("$r ", maxDepth+1)+`echo deeper`)
	c.run()
	const want = "csbx: --output 2KiB is wider than the enclosing run's limit of 1KiB; a run can only narrow it\n" +
		"deep\ncsbx: at most 8 runs may be nested\n"
	if c.output.String() != want {
		t.Errorf("got %q", &c.output)
	}
}

func TestExecs(t *testing.T) {
	c := create(t, profile(), "exit 137")
	limited := func(limits protocol.Limits) Request { return Request{Limits: limits, Contained: true} }
	const limit = 100 * time.Millisecond
	if r, _ := c.exec(limited(protocol.Limits{CPUTime: limit}), "exec "+spin); r.Exit.Signal != killed.Signal || r.Exit.CPUTime < limit {
		t.Errorf("at its CPU time: %+v", r)
	}
	if r, _ := c.exec(limited(protocol.Limits{WallClock: limit}), "exec sleep 86400"); r.Exit.Status != 137 || r.Exit.WallTime < limit {
		t.Errorf("at its wall clock: %+v", r)
	}
	// This may well have ended by itself before its output is read.
	if r, output := c.exec(limited(protocol.Limits{Output: 4}), "echo hello"); r.Exit.Status != 137 || output != "hell" {
		t.Errorf("at its output: %+v after %q", r, output)
	}
	if r, _ := c.exec(Request{Bare: true, Routine: true}, "exit 137"); r.Number != 4 || r.Exit.Signal != 0 || !r.Routine || len(r.Events) > 0 {
		t.Errorf("with no limit: %+v", r)
	}
	if before := c.Usage(); before.CPUTime != 0 || before.WallTime != 0 {
		t.Errorf("before its start, the container has used %+v", before)
	}
	want := []string{"1 cpu-time-limit --cpu-time 100ms", "2 wall-clock-limit --wall-clock 100ms", "3 output-limit --output 4B"}
	exit := c.run()
	if exit.EndedBy != 0 || exit.WallTime <= 0 || !slices.Equal(c.events, want) {
		t.Errorf("the container ended with %+v and %q", exit, c.events)
	}
	if all := c.container.Cgroup.CPUTime(); exit.CPUTime > all-limit {
		t.Errorf("its %v of CPU time include what was spent before its start, of %v", exit.CPUTime, all)
	}
}

func TestOnlyALimitedExecTakesItsChildrenAlong(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	for _, contained := range []bool{true, false} {
		r, _ := c.exec(Request{Contained: contained}, "sleep 86400 >/dev/null &")
		if left := c.container.Cgroup.Join(fmt.Sprint(runPrefix, r.Number)).IsPopulated(); left == contained {
			t.Errorf("contained is %t, and so is whether a child is left", contained)
		}
	}
}

func TestAProcessOfAnotherContainerGetsNoRun(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	if _, err := c.Begin(Request{Caller: os.Getpid()}); err == nil {
		t.Error("it got one")
	}
}

func TestTheSetUpIsNotTheRuns(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	// The launcher waits to open its report until the run's wall clock would have run out.
	const limit = time.Second
	fifo := c.init.Dir + "/report"
	check(t, unix.Mkfifo(fifo, 0o600))
	time.AfterFunc(limit+limit/4, func() { _, _ = os.ReadFile(fifo) })
	r, output := c.execArgs(Request{Limits: protocol.Limits{WallClock: limit}, Contained: true}, launcher.Run, "--report", fifo, "cat", "/proc/self/cgroup")
	if r.Exit.Status != 0 || !strings.Contains(output, "0::/container/csbx-run-1/csbx-run-2\n") {
		t.Errorf("got %+v after %q", r, output)
	}
}

func TestAnExecWithNoProfileIsOnlyPutInItsRun(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	c.unconfined = true
	_, output := c.exec(Request{}, `grep ^0:: /proc/self/cgroup; ulimit -t; env | grep SAN_; [ -e /proc/$$/fd/3 -o -e /proc/$$/fd/4 ] && echo leaked`)
	if output != "0::/container/csbx-run-1\nunlimited\n" {
		t.Errorf("got %q", output)
	}
}
