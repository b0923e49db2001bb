package hostbundle

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// stored is as a checkpoint has it, and so must go on being read.
const stored = `{"env":["A=1"],"dir":%q,"volumes":[{"destination":"/out","type":"bind","source":%q,"options":["rbind","rw"]}],
	"user":{"uid":7,"gid":8},"terminal":%t,"online":true,"profile":"c-run","egress":["*.test"],"limits":{"cpuTime":2000000000,"output":9}}`

func TestAForkCanOnlyNarrow(t *testing.T) {
	dir, other := t.TempDir(), t.TempDir()
	unit.Check(t, os.Symlink(dir, other+"/link"))
	keys := keyringOf(t.TempDir())
	sealedBy := func(keys keyring, work, volume string, terminal bool) json.RawMessage {
		var r recipe
		unit.Check(t, json.Unmarshal(fmt.Appendf(nil, stored, work, volume, terminal), &r))
		text, err := keys.seal(&r)
		unit.Check(t, err)
		return text
	}
	saved := func(work, volume string, terminal bool) json.RawMessage {
		return sealedBy(keys, work, volume, terminal)
	}
	usual := saved(dir, dir, false)
	for _, c := range []struct {
		recipe json.RawMessage
		fork   Command
		want   string
	}{
		{usual, Command{}, "[A=1] " + dir + " 7 [*.test] map[]"},
		{usual, Command{Env: []string{"B=2"}, Volumes: []string{other + ":/out"}}, "[A=1 B=2] " + other},
		{usual, Command{Egress: []string{"a.test:443"}}, "[a.test:443] map[io.csbx.egress.allow:a.test:443]"},
		{usual, Command{Egress: []string{""}}, "[] map[io.csbx.egress.allow:]"},
		{usual, Command{Egress: []string{"b.test"}}, "would widen"},
		{usual, Command{Limits: protocol.Limits{CPUTime: time.Minute}}, "is wider than the saved command's"},
		{usual, Command{Volumes: []string{other + ":/more"}}, "no rw volume on /more"},
		{usual, Command{Volumes: []string{other + ":/out:ro"}}, "no ro volume on /out"},
		{saved(dir, dir+"/gone", false), Command{}, "give it another source"},
		{saved(dir, other+"/link", false), Command{}, "now leads to " + dir},
		{usual, Command{Volumes: []string{other + "/link:/out"}}, "[A=1] " + dir},
		{saved(dir+"/gone", dir, false), Command{}, "is gone"},
		{saved(other+"/link", dir, false), Command{}, "is gone"},
		{saved(dir, dir, true), Command{}, "has a terminal"},
		{bytes.ReplaceAll(usual, []byte(dir), []byte("/")), Command{}, "was not made here"},
		{sealedBy(keyringOf(t.TempDir()), dir, dir, false), Command{}, "was not made here"},
		{nil, Command{}, "use the subcommand restore"},
	} {
		// An update had narrowed the list.
		r, err := Fork{Command: c.fork}.recipe(&checkpoint.Manifest{Recipe: c.recipe, Egress: &[]string{"a.test"}}, keys)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%v %s %d %v %v", r.Env, r.Volumes[0].Source, r.User.UID, r.Egress, r.annotations)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%+v gave %s, want %s", c.fork, got, c.want)
		}
	}
}

func TestAForksCommandHasTheSavedLimitsOrNarrowerOnes(t *testing.T) {
	fork := Fork{Command: Command{Args: []string{"make"}, User: "3:4", Limits: protocol.Limits{CPUTime: 1, Memory: 5}}}
	process, limits, err := fork.Process(specs.Process{Args: []string{"true"}}, protocol.Limits{CPUTime: 2, Output: 9})
	if err != nil || process.Args[0] != "make" || process.User.GID != 4 || limits != (protocol.Limits{CPUTime: 1, Memory: 5, Output: 9}) {
		t.Errorf("got %+v within %+v: %v", process, limits, err)
	}
}
