package plan

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

func TestACloneHasNoWiderEgress(t *testing.T) {
	none := []string{"none"}
	for _, c := range []struct{ saved, asked, want []string }{
		{none, none, none},
		{none, []string{"a.test"}, []string{"a.test"}},
		{[]string{}, none, []string{}},
		{[]string{"a.test:443"}, none, []string{"a.test:443"}},
		{[]string{"a.test:443"}, []string{"*.test", "b.example"}, []string{"a.test:443"}},
		{[]string{"*.test", "10.0.0.1"}, []string{"a.test:80", "10.0.0.0/8"}, []string{"a.test:80", "10.0.0.1"}},
		{[]string{"a.test:443"}, []string{"a.test:80"}, []string{}},
	} {
		p, saved := &Plan{}, &checkpoint.Manifest{}
		if !slices.Equal(c.saved, none) {
			saved.Egress = &c.saved
		}
		if !slices.Equal(c.asked, none) {
			p.Egress = egress.Config{Filtered: true, Allow: c.asked}
		}
		err, got := p.clone(saved, p.Resources), none
		if p.Egress.Filtered {
			got = p.Egress.Allow
		}
		if err != nil || !slices.Equal(got, c.want) || slices.Equal(got, c.asked) != (len(p.Notes) == 0) {
			t.Errorf("saved with %q and asked for %q, it has %q: %q, %v", c.saved, c.asked, got, p.Notes, err)
		}
	}
}

func TestACloneAcceptsNoMoreClients(t *testing.T) {
	for _, c := range []struct{ saved, asked, want bool }{{true, true, true}, {false, true, false}, {true, false, false}} {
		p := &Plan{Egress: egress.Config{Filtered: true, Accept: egress.Clients{Host: c.asked}}}
		err := p.clone(&checkpoint.Manifest{Egress: &[]string{}, Accept: egress.Clients{Host: c.saved}}, p.Resources)
		if err != nil || p.Egress.Accept.Host != c.want {
			t.Errorf("%+v gave %+v: %v", c, p.Egress.Accept, err)
		}
	}
}

func TestACloneHasTheTighterOfEachLimit(t *testing.T) {
	limits := func(memory, pids, quota int64, cpus string) (r specs.LinuxResources) {
		if r.CPU = (&specs.LinuxCPU{Cpus: cpus}); quota > 0 {
			r.CPU.Quota = &quota
		}
		if memory > 0 {
			r.Memory, r.Pids = &specs.LinuxMemory{Limit: &memory}, &specs.LinuxPids{Limit: &pids}
		}
		return r
	}
	for _, c := range []struct{ saved, asked, want specs.LinuxResources }{
		{limits(0, 0, 0, ""), limits(5, 5, 5, "1"), limits(5, 5, 5, "1")},
		{limits(5, 5, 5, "0"), limits(0, 0, 0, "1"), limits(5, 5, 5, "1")},
		{limits(5, 9, 5, ""), limits(9, 5, 9, ""), limits(5, 5, 5, "")},
		{limits(9, 5, 9, ""), limits(5, -1, 5, ""), limits(5, 5, 5, "")},
	} {
		p := &Plan{Ceiling: new(c.asked), WallClock: time.Hour}
		p.Resources = c.asked
		err := p.clone(&checkpoint.Manifest{Resources: c.saved, WallClock: time.Minute}, c.asked)
		if err != nil || !reflect.DeepEqual(p.Resources, c.want) || !reflect.DeepEqual(*p.Ceiling, c.want) || p.WallClock != time.Minute {
			t.Errorf("got %+v within %+v for %v: %v", p.Resources, p.Ceiling, p.WallClock, err)
		}
	}
}

var check = unit.Check

// termsInput has a value for each term that the plan adds.
func termsInput(profileName string, mountFlags int64) Input {
	in := input(settings.Settings{Profile: profileName})
	in.Spec = &specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: "rootfs"}, Process: &specs.Process{Args: []string{"sh"}, Cwd: "/"},
		Mounts: []specs.Mount{{Destination: `/a "b"`, Source: "/source", Options: []string{"rbind"}}},
		Linux: &specs.Linux{Resources: &specs.LinuxResources{}, Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace}, {Type: specs.NetworkNamespace}, {Type: specs.IPCNamespace},
		}},
	}
	in.Limits = protocol.Limits{CPUTime: time.Second, WallClock: time.Minute, Memory: 1 << 24, Output: 1}
	in.Host.Inspect = func(string) (bundle.Source, error) { return bundle.Source{Type: unix.S_IFDIR, Flags: mountFlags}, nil }
	return in
}

func mustPlan(t *testing.T, in Input) *Plan {
	t.Helper()
	p, err := New(in)
	check(t, err)
	return p
}

// The file is what 0.2.0 stored for termsInput, and so must never change. If this
// fails, stored checkpoints are refused, or are no longer compared in full.
func TestStoredTermsAreComparedInFull(t *testing.T) {
	const flags = unix.ST_NOSUID | unix.ST_NOEXEC
	var stored checkpoint.Terms
	text, err := os.ReadFile("testdata/terms-format-1.json")
	check(t, errors.Join(err, json.Unmarshal(text, &stored)))
	differences := func(in Input) []checkpoint.Term {
		now := mustPlan(t, in).Terms
		return slices.DeleteFunc(slices.Sorted(maps.Keys(stored)), func(name checkpoint.Term) bool { return stored[name] == now[name] })
	}
	for _, name := range append(profile.Names(), "") {
		if got := differences(termsInput(name, flags)); len(got) > 0 {
			t.Errorf("under the profile %q, the same bundle differs in %q", name, got)
		}
	}
	other := termsInput("", 0)
	other.Limits.Output, other.Spec.Mounts[0].Destination = 2, "/other"
	want := []checkpoint.Term{"command.limits", "host.bindFlags", "host.rootFlags", "mounts", `mounts:/a "b"`}
	if got := differences(other); !slices.Equal(got, want) {
		t.Errorf("another bundle differs in %q, want %q", got, want)
	}
}

func TestTermsAreStoredUnderIdentifiers(t *testing.T) {
	for name := range mustPlan(t, input(settings.Settings{})).Terms {
		if strings.Contains(string(name), " ") {
			t.Errorf("a term is stored under %q", name)
		}
	}
}

func TestACloneHasItsProfileAsItWasSaved(t *testing.T) {
	// In the release that saved it, the profile allowed more of everything.
	saved := &checkpoint.Manifest{Profile: profile.Build, Resources: *limits(64<<30, 6400_000)}
	saved.Resources.Pids = &specs.LinuxPids{Limit: new(int64(1 << 20))}
	saved.Machine.Disk = &vmm.Disk{Bytes: 1 << 40, BytesPerSecond: 1 << 41}
	for _, c := range []struct {
		asked         *specs.LinuxResources
		memory, quota int64
	}{
		{nil, 64 << 30, 6400_000},
		{limits(8<<30, 800_000), 8 << 30, 800_000},
		{limits(128<<30, 50_000), 64 << 30, 50_000},
	} {
		in := input(settings.Settings{Profile: profile.Build})
		in.Spec.Linux.Resources = cmp.Or(c.asked, in.Spec.Linux.Resources)
		p := mustPlan(t, in)
		p.WallClock = time.Hour
		check(t, p.clone(saved, *in.Spec.Linux.Resources))
		for _, r := range []specs.LinuxResources{p.Resources, *p.Ceiling} {
			if *r.Memory.Limit != c.memory || *r.Memory.Swap != c.memory || *r.CPU.Quota != c.quota || *r.Pids.Limit != 1<<20 {
				t.Errorf("got %d bytes, a quota of %d and %d pids; want %d, %d and the saved", *r.Memory.Limit, *r.CPU.Quota, *r.Pids.Limit, c.memory, c.quota)
			}
		}
		if p.Disk.Bytes != 1<<40 || p.Disk.BytesPerSecond != 1<<41 || p.WallClock != 0 {
			t.Errorf("got the disk %v and the wall clock %v", *p.Disk, p.WallClock)
		}
	}
}
