package container

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// stored returns a runtime that has the container "job" with this saved state.
func stored(t *testing.T, state []byte) *Runtime {
	t.Helper()
	root := t.TempDir()
	dir := filepath.Join(root, "job")
	runtime, err := NewRuntime(Options{Root: root})
	if err := errors.Join(err, os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, stateFile), state, 0o600)); err != nil {
		t.Fatal(err)
	}
	return runtime
}

// The file stands for what users have on disk, and so must never change.
func TestStateOfFormat1OpensWhole(t *testing.T) {
	saved, err := os.ReadFile("testdata/state-format-1.json")
	if err != nil {
		t.Fatal(err)
	}
	c, err := stored(t, saved).Load("job")
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	var want bytes.Buffer
	got, err := json.Marshal(c.record)
	if err := errors.Join(err, json.Compact(&want, saved)); err != nil || string(got) != want.String() {
		t.Errorf("loaded %s (%v)\nsaved  %s", got, err, &want)
	}
	if state := c.State(); state.Status != specs.StateStopped || state.Pid != 0 {
		t.Errorf("a container of an earlier boot is %+v", state)
	}
}

func TestStateOfALaterFormatIsLeftAlone(t *testing.T) {
	runtime := stored(t, []byte(`{"format":2,"id":"job"}`))
	if err := runtime.Delete(t.Context(), "job", true); !errors.Is(err, errNewerState) {
		t.Errorf("delete --force gave %v", err)
	}
	if _, err := runtime.Load("job"); !errors.Is(err, errNewerState) {
		t.Errorf("afterwards, loading gives %v", err)
	}
}
