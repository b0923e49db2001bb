package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

// stored returns a root that has the container "job" with this saved state.
func stored(t *testing.T, name string, state []byte) Root {
	t.Helper()
	root := t.TempDir()
	dir := filepath.Join(root, "job")
	check(t, errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, name), state, 0o600)))
	return Root(root)
}

// The file stands for what users have on disk, and so must never change.
func format1(t *testing.T) []byte {
	t.Helper()
	saved, err := os.ReadFile("testdata/state-format-1.json")
	check(t, err)
	return saved
}

func TestStateOfFormat1OpensWhole(t *testing.T) {
	saved := format1(t)
	e, err := stored(t, containerFile, saved).Load("job")
	check(t, err)
	defer e.Close()
	var want bytes.Buffer
	got, err := json.Marshal(e.Container)
	if err := errors.Join(err, json.Compact(&want, saved)); err != nil || string(got) != want.String() {
		t.Errorf("loaded %s (%v)\nsaved  %s", got, err, &want)
	}
	if state := e.OCI(e.CurrentStatus()); state.Status != specs.StateStopped || state.Pid != 0 {
		t.Errorf("a container of an earlier boot is %+v", state)
	}
}

func openSandbox(t *testing.T, c *ContainerEntry) *SandboxEntry {
	t.Helper()
	s, err := c.OpenSandbox()
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

func TestASandboxOfFormat1IsMigratedWhole(t *testing.T) {
	of020 := bytes.Replace(format1(t), []byte(`"overheadMiB"`), []byte(`"features":["runs"],"origin":{"vmm":"qemu"},"spoolPath":"/s",
		"spareMiB":3,"addedMiB":2,"offeredMiB":1,"standIns":4,"profileOrigin":["c-build"],"firstEgress":{},"unpackedDir":"/u","overheadMiB"`), 1)
	unused := []string{"features", "podResources", "spareMiB", "addedMiB", "offeredMiB"}
	for revision, saved := range map[protocol.Revision][]byte{0: format1(t), protocol.FirstRevision: of020} {
		c := openJob(t, stored(t, containerFile, saved))
		s := openSandbox(t, c)
		check(t, c.Load(), s.Load(), s.Save(), c.Save())
		if s.Revision != revision || !s.Has(&c.Container) || s.Monitor != c.StandIn || !s.Pod || *s.Resources.Memory.Limit != 1<<30 ||
			!reflect.DeepEqual(s.Cgroup, c.Cgroup) || s.Profile != c.Profile {
			t.Errorf("got %+v", s.Sandbox)
		}
		var old, now map[string]json.RawMessage
		check(t, json.Unmarshal(c.VM, &old), json.Unmarshal(s.saved, &now))
		for key, value := range old {
			var want bytes.Buffer
			if check(t, json.Compact(&want, value)); !slices.Contains(unused, key) && string(now[key]) != want.String() {
				t.Errorf("%s was %s, and is %s", key, &want, now[key])
			}
		}

		check(t, s.Change(func() error { s.StandIns = 9; return nil }))
		again := openSandbox(t, c)
		if check(t, again.Load(), c.Load()); again.StandIns != 9 || c.Format != 1 || c.VM == nil {
			t.Errorf("after a change, the sandbox is %+v and the container %+v", again.Sandbox, c.Container)
		}
	}
}

func TestASandboxHasALockOfItsOwn(t *testing.T) {
	c := claimJob(t, Root(t.TempDir()))
	holder, other := openSandbox(t, c), openSandbox(t, c)
	for i, s := range []*SandboxEntry{holder, other} {
		if locked, err := s.TryLock(); locked != (i == 0) || err != nil {
			t.Errorf("beside the container's lock, try %d gave %v and %v", i, locked, err)
		}
	}
	check(t, c.Remove())
	if lockErr, saveErr := other.Lock(t.Context()), holder.Save(); !errors.Is(lockErr, ErrNotExist) || !errors.Is(saveErr, ErrDeleted) {
		t.Errorf("once the container is removed, Lock gives %v and Save %v", lockErr, saveErr)
	}
}

func TestSalvage(t *testing.T) {
	for name, c := range map[string]struct {
		file   string
		saved  []byte
		bundle string
		want   error
	}{
		"the copy from creation": {file: containerSpare, saved: format1(t), bundle: "/srv/bundle"},
		"only damage":            {file: containerFile, saved: []byte("{")},
		"a later format":         {file: containerFile, saved: []byte(`{"format":3,"id":"job"}`), want: errNewerState},
	} {
		e, err := stored(t, c.file, c.saved).Open("job")
		check(t, err)
		if err := e.Salvage(); !errors.Is(err, c.want) || e.Bundle != c.bundle {
			t.Errorf("%s: got the bundle %q and %v", name, e.Bundle, err)
		}
		e.Close()
	}
}

func TestAnEarlierBootsIDIsFreedOnce(t *testing.T) {
	root := stored(t, containerFile, format1(t))
	if _, err := root.Claim(Container{ID: "job"}); !errors.Is(err, ErrExist) {
		t.Errorf("claiming a used id gave %v", err)
	}
	if removed, err := root.Sweep(); err != nil || len(removed) != 1 {
		t.Fatalf("removed %+v (%v)", removed, err)
	}
	e, err := root.Claim(Container{ID: "job", Process: &specs.Process{}})
	check(t, err)
	defer e.Close()
	saveErr := e.Save()
	if removed, err := root.Sweep(); errors.Join(saveErr, err) != nil || len(removed) != 0 {
		t.Errorf("a second sweep removed %+v (%v, %v)", removed, saveErr, err)
	}
}
