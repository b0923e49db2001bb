package report

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func create(t *testing.T, dir, id string) *os.File {
	t.Helper()
	return createAt(t, keyOf(dir, id))
}

func keyOf(dir, id string) Key { return Key{Dir: dir, Root: "/run/csbx", ID: id} }

func createAt(t *testing.T, key Key) *os.File {
	t.Helper()
	f, err := Create(key, "c-build")
	check(t, err, Publish(key))
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func read(t *testing.T, dir, id string) *Report {
	t.Helper()
	r, err := Read(keyOf(dir, id))
	check(t, err)
	return r
}

var (
	ptrace = protocol.Event{Kind: protocol.EventSyscall, Detail: "ptrace", PID: 7, Command: "a.out"}
	oom    = protocol.Event{Kind: protocol.EventOOM, PID: 8, Command: "cc1"}
	lookup = protocol.Event{Kind: protocol.EventName, Detail: "example.test"}
)

func TestVerdict(t *testing.T) {
	for _, tc := range []struct {
		name    string
		events  []protocol.Event
		status  int
		outcome Outcome
		verdict string
	}{
		{"clean", nil, 0, Exited, ""},
		{"killed from outside", nil, 137, Exited, ""},
		{"denied call", []protocol.Event{ptrace}, 159, Stopped, `csbx: "a.out" (pid 7) was killed for the denied system call ptrace; use the profile c-debug`},
		{"in a child", []protocol.Event{lookup, ptrace}, 0, Exited, `csbx: "a.out" (pid 7) was killed`},
		{"the status picks the cause", []protocol.Event{ptrace, oom, lookup}, 137, Stopped, `csbx: "cc1" (pid 8) was killed at the memory limit (and 2 more`},
		{"no process", []protocol.Event{lookup, lookup}, 1, Exited, "csbx: the container was denied the name example.test; list it"},
		{"escapes", []protocol.Event{{Kind: protocol.EventName, Detail: "a\nb\u202e", PID: 1, Command: "\x1b[2J\""}}, 1, Exited, `csbx: "\x1b[2J\"" (pid 1) was denied the name a\nb\u202e;`},
		{"unknown kind", []protocol.Event{{Kind: "\x1b"}}, 0, Exited, ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir, recorder := startRecorder(t)
			for _, event := range tc.events {
				recorder.Event(event)
			}
			recorder.Exit(protocol.Exit{Status: tc.status, CPUTime: 1247 * time.Millisecond})
			line, r := recorder.Verdict(), read(t, dir, "c")
			if !strings.HasPrefix(line, tc.verdict) || (line == "") != (tc.verdict == "") {
				t.Errorf("got %q, want %q", line, tc.verdict)
			}
			if r.Outcome != tc.outcome || r.ExitStatus != tc.status || r.CPUSeconds != 1.247 || r.Verdict != strings.TrimPrefix(line, "csbx: ") {
				t.Errorf("got %+v with %+v", r, r.Usage)
			}
		})
	}
}

func TestJournalWithoutAnEndIsLostOnceUnlocked(t *testing.T) {
	dir := t.TempDir()
	f := create(t, dir, "c")
	NewRecorder(f).Event(oom)
	_, err := f.WriteString(`{"exit":{"sta`)
	check(t, err)
	if r := read(t, dir, "c"); r.Outcome != Running {
		t.Errorf("while locked: %s", r.Outcome)
	}
	_ = f.Close()
	if r := read(t, dir, "c"); r.Outcome != Lost || r.Usage != nil || len(r.Events) != 1 {
		t.Errorf("once unlocked: %+v", r)
	}
}

func TestFloodDoesNotHideTheCause(t *testing.T) {
	dir, recorder := startRecorder(t)
	for i := range 5000 {
		recorder.Event(protocol.Event{Kind: protocol.EventName, Detail: fmt.Sprint(i, strings.Repeat("\x00", 999))})
	}
	recorder.Event(oom)
	recorder.Exit(protocol.Exit{Status: 137})
	recorder.Fail("after the end")
	if r := read(t, dir, "c"); r.Cause != protocol.EventOOM || !r.Truncated || len(r.Events) != MaxEventsPerKind+1 {
		t.Errorf("cause %q, truncated %v, %d events", r.Cause, r.Truncated, len(r.Events))
	}
}

func TestFollow(t *testing.T) {
	for name, want := range map[string]error{"exit": nil, "close": nil, "cancel": context.Canceled} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			f := create(t, dir, "c")
			recorder := NewRecorder(f)
			recorder.Event(ptrace)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			end := map[string]func(){"exit": func() { recorder.Exit(protocol.Exit{}) }, "close": func() { _ = f.Close() }, "cancel": cancel}[name]
			var got []protocol.Event
			err := Follow(ctx, keyOf(dir, "c"), func(event protocol.Event) {
				if got = append(got, event); event == ptrace {
					recorder.Event(oom)
				} else {
					end()
				}
			})
			if !errors.Is(err, want) || len(got) != 2 {
				t.Errorf("got %v after %v", err, got)
			}
		})
	}
}

func TestPruneKeepsTheNewestAndTheLive(t *testing.T) {
	dir := t.TempDir()
	for age, id := range []string{"new", "old", "live"} {
		if f := create(t, dir, id); id != "live" {
			_ = f.Close()
		}
		when := time.Now().Add(-time.Duration(age) * time.Hour)
		check(t, os.Chtimes(filepath.Join(dir, id+extension), when, when))
	}
	check(t, prune(dir, 2, 1))
	for id, want := range map[string]error{"new": nil, "old": ErrNotFound, "live": nil} {
		if _, err := Read(keyOf(dir, id)); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", id, err, want)
		}
	}
}

func TestIDs(t *testing.T) {
	dir := t.TempDir()
	if _, err := Create(keyOf(dir, "../c"), ""); err == nil {
		t.Error("an id with a slash was accepted")
	}
	long := strings.Repeat("x", 255)
	create(t, dir, long)
	if r := read(t, dir, long); r.ID != long {
		t.Errorf("got id %q", r.ID)
	}
}
