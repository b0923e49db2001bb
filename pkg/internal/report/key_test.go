package report

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

// store leaves the report of a container that has exited.
func store(t *testing.T, key Key, status int) {
	t.Helper()
	f := createAt(t, key)
	NewRecorder(f).Exit(protocol.Exit{Status: status})
	f.Close()
}

func expectStatus(t *testing.T, key Key, want int) {
	t.Helper()
	if r, err := Read(key); err != nil || r.Usage == nil || r.ExitStatus != want {
		t.Errorf("under %s: got %+v, %v; want the status %d", key.Root, r, err, want)
	}
}

func TestADraftLeavesTheStoredReport(t *testing.T) {
	key := keyOf(t.TempDir(), "job")
	store(t, key, 7)
	draft, err := Create(key, "")
	check(t, err)
	defer draft.Close()
	expectStatus(t, key, 7)
	if r, err := ReadDraft(key); err != nil || r.Outcome != Running {
		t.Errorf("the draft is %+v, %v", r, err)
	}
	check(t, DiscardDraft(key))
	expectStatus(t, key, 7)
	if files, _ := os.ReadDir(key.Dir); len(files) != 1 {
		t.Errorf("the directory has %v", files)
	}
}

func TestEachRootHasItsOwnReportOfAnID(t *testing.T) {
	dir := t.TempDir()
	first, second, third := Key{dir, "/run/a", "job"}, Key{dir, "/run/b", "job"}, Key{dir, "/run/c", "job"}
	store(t, first, 1)
	if found, err := third.InAnyRoot(); found != first || err != nil {
		t.Errorf("the only report is at %+v, %v", found, err)
	}
	for status := 2; status < 6; status += 2 {
		store(t, second, status)
		expectStatus(t, first, status-1)
		store(t, first, status+1)
		expectStatus(t, second, status)
	}
	if files, _ := os.ReadDir(dir); len(files) != 2 {
		t.Errorf("the directory has %v", files)
	}
	const advice = "--root /run/a or --root /run/b"
	check(t, os.Chtimes(dir+"/job.jsonl", time.Time{}, time.Now().Add(time.Hour))) // It is the first root's.
	for key, want := range map[Key]error{first: nil, second: ErrAmbiguous, third: ErrAmbiguous} {
		if found, err := key.InAnyRoot(); found != key || !errors.Is(err, want) || err != nil && !strings.Contains(err.Error(), advice) {
			t.Errorf("with the default root %s: %+v, %v", key.Root, found, err)
		}
	}
	if _, err := Read(third); !errors.Is(err, ErrNotFound) || !strings.Contains(err.Error(), advice) {
		t.Errorf("under a third root: %v", err)
	}
	check(t, Discard(dir, "job"))
	if files, _ := os.ReadDir(dir); len(files) != 0 {
		t.Errorf("the directory still has %v", files)
	}
}

func TestTwoPathsToARootAreOneRoot(t *testing.T) {
	dir, run := t.TempDir(), t.TempDir()
	link := filepath.Join(t.TempDir(), "run")
	check(t, os.Symlink(run, link))
	store(t, Key{dir, link + "/gone", "job"}, 1)
	store(t, Key{dir, run + "/gone", "job"}, 2)
	expectStatus(t, Key{dir, link + "/gone", "job"}, 2)
}

func TestJournalsOfEarlierReleasesOpen(t *testing.T) {
	const header, exit = `{"header":{"version":1,"id":"job","created":"2026-01-05T09:30:00Z"}}` + "\n", `{"exit":{"status":7}}` + "\n"
	for release, root := range map[string]string{"0.1.0": "", "0.2.0": `{"root":"/run/docker"}` + "\n"} {
		t.Run(release, func(t *testing.T) {
			dir := t.TempDir()
			check(t, os.WriteFile(dir+"/job.jsonl", []byte(header+root+exit), 0o600))
			found, err := keyOf(dir, "job").InAnyRoot()
			check(t, err)
			expectStatus(t, found, 7)
			docker := Key{dir, "/run/docker", "job"}
			store(t, keyOf(dir, "job"), 1)
			expectStatus(t, docker, 7)
			store(t, docker, 2)
			expectStatus(t, docker, 2)
			expectStatus(t, keyOf(dir, "job"), 1)
		})
	}
}

func TestTheLongestJournalIsReadToItsEnd(t *testing.T) {
	dir := t.TempDir()
	f := create(t, dir, "c")
	recorder := NewRecorder(f)
	// JSON takes six bytes for each of these, which is the most for any.
	text := strings.Repeat("<", 1<<10)
	fault := &protocol.Fault{Signal: text, Address: text, Argument: text, Call: text}
	for range 64 {
		fault.Frames = append(fault.Frames, protocol.Frame{Function: text[:80]})
	}
	for pid := range 2 * MaxEventsPerKind {
		for kind := range guards {
			recorder.Event(protocol.Event{Kind: kind, PID: pid, Detail: text, Command: text, Fault: fault})
		}
	}
	for number := range maxRuns {
		recorder.Run(protocol.RunResult{Number: number, Command: text, Events: []protocol.Event{{Kind: protocol.EventOOM, Detail: text}}})
		recorder.Run(protocol.RunResult{Number: number, Command: text, Routine: true})
	}
	recorder.Exit(protocol.Exit{Status: 3})
	f.Close()
	r := read(t, dir, "c")
	got := fmt.Sprint(r.Outcome, " ", len(r.Events), r.Truncated, r.RunsTruncated)
	if want := fmt.Sprint(Exited, " ", len(guards)*MaxEventsPerKind, true, true); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if t.Logf("it has %d bytes", recorder.size); recorder.size > maxJournal/2 {
		t.Error("that leaves maxJournal too little margin")
	}
}
