package container

import (
	"os"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
)

func TestAWardenLeavesAnothersContainer(t *testing.T) {
	root, creator := state.Root(t.TempDir()), hostproc.Process{PID: 7, StartTime: 1}
	entry, err := root.Claim(state.Container{ID: "c", Creator: creator, Process: &specs.Process{}})
	if err != nil {
		t.Fatal(err)
	}
	err = entry.SaveFirst()
	entry.Close()
	if err != nil {
		t.Fatal(err)
	}
	for _, dead := range []hostproc.Process{{PID: 7, StartTime: 2}, creator} {
		err := ward{Root: string(root), ID: "c", Creator: dead}.delete()
		if _, gone := os.Stat(entry.Name()); err != nil || (gone != nil) != (dead == creator) {
			t.Errorf("for %+v: got %v, and the directory: %v", dead, err, gone)
		}
	}
}
