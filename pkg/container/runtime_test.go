package container

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func TestStateOfALaterFormatIsLeftAlone(t *testing.T) {
	const remedy = "use the newer csbx that made it"
	root := t.TempDir()
	dir := filepath.Join(root, "job")
	runtime, err := NewRuntime(Options{Root: root})
	check(t, errors.Join(err, os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "state.json"), []byte(`{"format":3,"id":"job"}`), 0o600)))
	if err := runtime.Delete(t.Context(), "job", true); err == nil || !strings.Contains(err.Error(), remedy) {
		t.Errorf("delete --force gave %v", err)
	}
	if _, err := runtime.Load("job"); err == nil || !strings.Contains(err.Error(), remedy) {
		t.Errorf("afterwards, loading gives %v", err)
	}
}

// This test's program never calls RunHelper, so a stand-in would run the tests again.
func TestAProgramWithoutRunHelperIsNotRunAgain(t *testing.T) {
	runtime, err := NewRuntime(Options{Root: t.TempDir()})
	check(t, err)
	if _, _, err := runtime.Create(t.Context(), "job", CreateOptions{}); err == nil || !strings.Contains(err.Error(), "RunHelper") {
		t.Errorf("got %v", err)
	}
}

func TestAWardenLeavesAnothersContainer(t *testing.T) {
	root, creator := state.Root(t.TempDir()), hostproc.Process{PID: 7, StartTime: 1}
	entry, err := root.Claim(state.Container{ID: "c", Creator: creator, Process: &specs.Process{}})
	check(t, err)
	err = entry.SaveFirst()
	entry.Close()
	check(t, err)
	for _, dead := range []hostproc.Process{{PID: 7, StartTime: 2}, creator} {
		err := ward{Root: string(root), ID: "c", Creator: dead}.delete()
		if _, gone := os.Stat(entry.Name()); err != nil || (gone != nil) != (dead == creator) {
			t.Errorf("for %+v: got %v, and the directory: %v", dead, err, gone)
		}
	}
}
