package run

import (
	"math"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestStolenTimeIsNotCounted(t *testing.T) {
	const s = time.Second
	asleep := proc.CPU{Idle: 10 * s}
	// Each case is of ten seconds.
	for name, tc := range map[string]struct {
		charged, want time.Duration
		cpus          []proc.CPU
	}{
		"none is stolen":                {10 * s, 10 * s, []proc.CPU{{Busy: 10 * s}, asleep}},
		"the kernel does not say":       {10 * s, 10 * s, nil},
		"from its CPU":                  {10 * s, 2 * s, []proc.CPU{{Busy: 2 * s, Stolen: 8 * s}, asleep}},
		"from both of its CPUs":         {20 * s, 12 * s, []proc.CPU{{Busy: 5 * s, Stolen: 5 * s}, {Busy: 7 * s, Stolen: 3 * s}}},
		"from it and a neighbour":       {10 * s, 5 * s, []proc.CPU{{Busy: 5 * s, Stolen: 5 * s}, {Busy: 5 * s, Stolen: 5 * s}}},
		"from a CPU that it shares":     {2 * s, s, []proc.CPU{{Busy: 5 * s, Stolen: 5 * s}}},
		"from it or a neighbour":        {10 * s, 2 * s, []proc.CPU{{Busy: 10 * s}, {Busy: 2 * s, Stolen: 8 * s}}},
		"from a CPU that was waking up": {10 * s, 10 * s, []proc.CPU{{Busy: 10 * s}, {Busy: s, Idle: 9 * s, Stolen: 8 * s}}},
		"while it slept":                {0, 0, []proc.CPU{{Busy: 2 * s, Stolen: 8 * s}}},
		"ticks that it hid from":        {10 * s, 9 * s, []proc.CPU{{Stolen: s}}},
	} {
		start := reading{at: time.Now(), cpuTime: time.Hour, cpus: make([]proc.CPU, len(tc.cpus))}
		m := meter{last: start}
		if got := m.count(reading{start.at.Add(10 * s), start.cpuTime + tc.charged, tc.cpus}); got.Round(time.Millisecond) != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestFrequentReadingsLoseNoStolenTime(t *testing.T) {
	start := time.Now()
	m, got := meter{last: reading{at: start, cpus: []proc.CPU{{}}}}, time.Duration(0)
	for now := time.Millisecond; now <= 10*time.Second; now += time.Millisecond {
		half := (now / 2).Truncate(10 * time.Millisecond)
		got = m.count(reading{start.Add(now), now, []proc.CPU{{Busy: half, Stolen: half}}})
	}
	if (got - 5*time.Second).Abs() > 150*time.Millisecond {
		t.Errorf("half of 10 s was stolen, and %v is counted", got)
	}
}

func TestNoLimitCountsStolenTime(t *testing.T) {
	const limit = 100 * time.Millisecond
	for name, tc := range map[string]struct {
		script  string
		cpuTime time.Duration
	}{
		"a run's":       {`$r --cpu-time 100ms sh -c 'cp robbed stat; exec /probe spin'`, 0},
		"the profile's": {`cp robbed stat; exec /probe spin`, limit},
	} {
		t.Run(name, func(t *testing.T) {
			p := profile()
			p.CPUTime = tc.cpuTime
			c := create(t, p, tc.script)
			// Once the script has begun, every CPU is said to have been stolen all along.
			check(t, os.WriteFile(c.init.Dir+"/stat", slices.Repeat([]byte("cpu0 0\n"), 64), 0o644))
			check(t, os.WriteFile(c.init.Dir+"/robbed", slices.Repeat([]byte("cpu0 0 0 0 0 0 0 0 999999\n"), 64), 0o644))
			check(t, unix.Mount(c.init.Dir+"/stat", "/proc/stat", "", unix.MS_BIND, ""))
			defer func() { check(t, unix.Unmount("/proc/stat", unix.MNT_DETACH)) }()
			if exit := c.run(); c.output.String() != ".\n" || len(c.events) > 0 || exit.CPUTime > limit {
				t.Errorf("got %+v with %q, after %q", exit, c.events, &c.output)
			}
		})
	}
}

func TestTheClocksStopAsTheProgramDumps(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	const limit = 2 * time.Second
	outer, err := c.Begin(Request{Limits: protocol.Limits{WallClock: limit}})
	check(t, err)
	defer outer.Abandon()
	inner := &Run{group: c.Group, outer: outer, cgroup: outer.cgroup}
	outer.program.Store(7)
	inner.program.Store(7)
	if inner.stopClocks(8, true); outer.finish.Load() != nil {
		t.Fatal("a child's dump has stopped the clocks")
	}
	if inner.stopClocks(7, true); outer.finish.Load() == nil {
		t.Fatal("the program's dump has not stopped the clocks")
	}
	outer.unlessEnded(func() {
		outer.started = outer.finish.Load().at.Add(-limit)
		if outer.checkTime(); outer.stopped || outer.measure(protocol.Exit{}).WallTime != limit {
			t.Errorf("during the dump: %q", c.events)
		}
		outer.finish.Load().at = time.Now().Add(-patience)
		if outer.checkTime(); !outer.stopped {
			t.Error("a dump can take for ever")
		}
	})
}

func TestAProgramThatOutlivesItsDumpHasItsTimeCounted(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	for status, stopped := range map[int]bool{0: true, 139: false} {
		r, err := c.Begin(Request{Limits: protocol.Limits{WallClock: time.Second}})
		check(t, err)
		r.program.Store(math.MaxInt32)
		r.stopClocks(math.MaxInt32, true)
		r.started = time.Now().Add(-time.Minute)
		if r.End(protocol.Exit{Status: status}); r.stopped != stopped {
			t.Errorf("after the status %d, stopped is %t", status, r.stopped)
		}
		r.Abandon()
	}
}
