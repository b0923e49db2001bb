package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// stored returns a root that has the container "job" with this saved state.
func stored(t *testing.T, name string, state []byte) Root {
	t.Helper()
	root := t.TempDir()
	dir := filepath.Join(root, "job")
	if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, name), state, 0o600)); err != nil {
		t.Fatal(err)
	}
	return Root(root)
}

// The file stands for what users have on disk, and so must never change.
func format1(t *testing.T) []byte {
	t.Helper()
	saved, err := os.ReadFile("testdata/state-format-1.json")
	if err != nil {
		t.Fatal(err)
	}
	return saved
}

func TestStateOfFormat1OpensWhole(t *testing.T) {
	saved := format1(t)
	e, err := stored(t, stateFile, saved).Load("job")
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	var want bytes.Buffer
	got, err := json.Marshal(e.Record)
	if err := errors.Join(err, json.Compact(&want, saved)); err != nil || string(got) != want.String() || !e.Verdict {
		t.Errorf("loaded %s (%v)\nsaved  %s", got, err, &want)
	}
	if state := e.OCI(e.CurrentStatus()); state.Status != specs.StateStopped || state.Pid != 0 {
		t.Errorf("a container of an earlier boot is %+v", state)
	}
}

func TestSalvage(t *testing.T) {
	for name, c := range map[string]struct {
		file   string
		saved  []byte
		bundle string
		want   error
	}{
		"the copy from creation": {file: spareFile, saved: format1(t), bundle: "/srv/bundle"},
		"only damage":            {file: stateFile, saved: []byte("{")},
		"a later format":         {file: stateFile, saved: []byte(`{"format":2,"id":"job"}`), want: errNewerState},
	} {
		e, err := stored(t, c.file, c.saved).Open("job")
		if err != nil {
			t.Fatal(err)
		}
		if err := e.Salvage(); !errors.Is(err, c.want) || e.Bundle != c.bundle {
			t.Errorf("%s: got the bundle %q and %v", name, e.Bundle, err)
		}
		e.Close()
	}
}

func TestAnEarlierBootsIDIsFreedOnce(t *testing.T) {
	root := stored(t, stateFile, format1(t))
	if _, err := root.Claim(Record{ID: "job"}); !errors.Is(err, ErrExist) {
		t.Errorf("claiming a used id gave %v", err)
	}
	if removed, err := root.Sweep(); err != nil || len(removed) != 1 {
		t.Fatalf("removed %+v (%v)", removed, err)
	}
	e, err := root.Claim(Record{ID: "job", Process: &specs.Process{}})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	saveErr := e.Save()
	if removed, err := root.Sweep(); errors.Join(saveErr, err) != nil || len(removed) != 0 {
		t.Errorf("a second sweep removed %+v (%v, %v)", removed, saveErr, err)
	}
}
