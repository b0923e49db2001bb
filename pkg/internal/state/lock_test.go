package state

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func claimJob(t *testing.T, root Root) *ContainerEntry {
	t.Helper()
	e, err := root.Claim(Container{ID: "job", Status: specs.StateRunning, Process: &specs.Process{}})
	check(t, err)
	t.Cleanup(e.Close)
	return e
}

func openJob(t *testing.T, root Root) *ContainerEntry {
	t.Helper()
	e, err := root.Open("job")
	check(t, err)
	t.Cleanup(e.Close)
	return e
}

func TestAnEvictedHolderCanTouchNothing(t *testing.T) {
	root := Root(t.TempDir())
	holder := claimJob(t, root)
	ctx, cancel := context.WithCancelCause(t.Context())
	defer holder.OnEviction(cancel)()
	waiter, waited := openJob(t, root), make(chan error)
	go func() { waited <- waiter.Lock(t.Context()) }()

	deleter := openJob(t, root)
	check(t, deleter.Seize())
	<-ctx.Done()
	if err := holder.Save(); !errors.Is(err, ErrDeleted) {
		t.Errorf("the holder's Save gave %v", err)
	}
	check(t, deleter.Remove())
	if err := <-waited; !errors.Is(err, ErrNotExist) {
		t.Errorf("the wait for the lock gave %v", err)
	}

	successor := claimJob(t, root)
	if saveErr, removeErr := holder.Save(), holder.Remove(); !errors.Is(saveErr, ErrNotExist) || !errors.Is(removeErr, ErrNotExist) {
		t.Errorf("the holder's Save gave %v, and its Remove %v", saveErr, removeErr)
	}
	check(t, successor.Load(), successor.Save())
}

func TestWhatAKillLeavesWithoutARecordCanBeClaimed(t *testing.T) {
	for file, want := range map[string]error{containerFile + draftSuffix: nil, evictedFile: nil, sandboxLock: nil, containerSpare: ErrExist, "another's": ErrExist} {
		e, err := stored(t, file, []byte("{")).Claim(Container{ID: "job"})
		if !errors.Is(err, want) {
			t.Errorf("with %s: got %v, want %v", file, err, want)
		}
		if err == nil {
			e.Close()
		}
	}
}

func TestAFailedChangeLeavesTheSavedRecord(t *testing.T) {
	e := claimJob(t, Root(t.TempDir()))
	err := e.Change(func() error {
		e.Bundle = "saved midway"
		check(t, e.Save())
		e.Status, e.Process.Cwd = specs.StateStopped, "/changed"
		return io.EOF
	})
	if !errors.Is(err, io.EOF) || e.Status != specs.StateRunning || e.Process.Cwd != "" || e.Bundle != "saved midway" {
		t.Errorf("got %v and %+v", err, e.Container)
	}
}

func TestASweepSparesWhatAnotherProcessHas(t *testing.T) {
	root := stored(t, containerFile, format1(t))
	old := openJob(t, root)
	check(t, old.Load(), old.Lock(t.Context()))
	if removed, err := root.Sweep(); err == nil || len(removed) > 0 || old.Removed() {
		t.Fatalf("under another's lock, it removed %+v (%v)", removed, err)
	}
	// That other sweeps it, and takes the id, after this one has listed it.
	check(t, old.Remove())
	successor := claimJob(t, root)
	successor.Unlock()
	if err := root.removeFrom(old.Creator.Boot, "job"); !errors.Is(err, ErrNotExist) || successor.Removed() {
		t.Errorf("the new container was swept (%v)", err)
	}
}

func TestAWantOfDescriptorsIsNoDamage(t *testing.T) {
	root := stored(t, containerFile, format1(t))
	e := openJob(t, root)
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	salvageErr := e.Salvage()
	removed, sweepErr := root.Sweep()
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	if !errors.Is(salvageErr, unix.EMFILE) || sweepErr == nil || len(removed) > 0 {
		t.Errorf("Salvage gave %v, and Sweep %+v and %v", salvageErr, removed, sweepErr)
	}
	_, err := os.Stat(filepath.Join(string(root), "job", containerFile))
	check(t, err)
}
