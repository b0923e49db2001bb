package plan

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// input is runc's example bundle, on a host with 16 GiB and 8 CPUs.
func input(operator settings.Settings) Input {
	operator.DefaultMemory = 2 << 30
	return Input{Dir: "/bundle", Spec: specconv.Example(), Settings: &operator, Host: Host{
		Host:   bundle.Host{Inspect: func(string) (bundle.Source, error) { return bundle.Source{Type: unix.S_IFDIR}, nil }},
		Memory: 16 << 30, CPUs: 8, SelectProfile: profile.Select,
	}}
}

func limits(memory, quota int64) *specs.LinuxResources {
	return &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &memory}, CPU: &specs.LinuxCPU{Quota: &quota}}
}

// policies is a plan without the bundle's part, and with the large fields in brief.
type policies struct {
	Plan
	confinedAs    string
	memoryCeiling int64
}

func policiesOf(p Plan) policies {
	var brief policies
	if p.confining != nil {
		brief.confinedAs = p.confining.Name
	}
	if p.Ceiling != nil {
		brief.memoryCeiling = *p.Ceiling.Memory.Limit
	}
	p.Split, p.confining, p.Ceiling, p.Egress.Allow, p.ProfileOrigin, p.Terms = bundle.Split{}, nil, nil, nil, nil, nil
	p.Egress.Accept = egress.Clients{}
	p.Size = bundle.Size{MemoryMiB: p.Size.MemoryMiB, CPUs: p.Size.CPUs} // The rest has a test of its own.
	brief.Plan = p
	return brief
}

func TestEachPolicyIsAField(t *testing.T) {
	const wallClock = 10 * time.Minute
	file := filepath.Join(t.TempDir(), profile.Build)
	writeErr := os.WriteFile(file, []byte("extends = 'c-build'\n[limits]\nwall_clock = '10m'"), 0o600)
	build, err := profile.Load(profile.Build)
	check(t, errors.Join(writeErr, err))
	pin := func(in *Input) { in.Settings.Profile = file }
	plain := func(memoryMiB int64, cpus int) policies {
		return policies{Plan: Plan{Size: bundle.Size{MemoryMiB: memoryMiB, CPUs: cpus}, SealRoot: true, LoadsModules: true}}
	}
	writable, pod := plain(2048, 8), plain(416, 2)
	writable.SealRoot = false
	confined := func(memoryMiB int64, cpus int, ceiling int64, wallClock time.Duration) policies {
		return policies{confinedAs: profile.Build, memoryCeiling: ceiling, Plan: Plan{
			Profile: profile.Build, Size: bundle.Size{MemoryMiB: memoryMiB, CPUs: cpus}, Egress: egress.Config{Filtered: true},
			Disk:         &vmm.Disk{Bytes: build.Disk.Bytes, BytesPerSecond: build.Disk.BytesPerSecond, IOPS: build.Disk.IOPS},
			ReadOnlyRoot: true, NoSetuid: true, WallClock: wallClock, Verdict: true,
		}}
	}
	for name, c := range map[string]struct {
		change func(*Input)
		want   policies
	}{
		"a plain container": {func(*Input) {}, plain(2048, 8)},
		"a writable root":   {func(in *Input) { in.Spec.Root.Readonly = false }, writable},
		"limits":            {func(in *Input) { in.Spec.Linux.Resources = limits(256<<20, 50000) }, plain(512, 8)},
		"max_cpus":          {func(in *Input) { in.Settings.MaxCPUs = 3 }, plain(2048, 3)},
		"a pod":             {func(in *Input) { in.Pod.Resources = limits(256<<20, 200000) }, pod},
		"a pinned profile":  {pin, confined(1536, 2, 1<<30, wallClock)},
		"a profile and stricter limits": {
			func(in *Input) { pin(in); in.Spec.Linux.Resources = limits(128<<20, 50000) }, confined(256, 1, 128<<20, wallClock),
		},
		"a pod under a profile": {func(in *Input) { pin(in); in.Pod.Resources = limits(0, 0) }, confined(2048, 8, 1<<30, 0)},
		"a profile from the pod": {
			func(in *Input) { in.Pod.Annotations = map[string]string{annotationProfile: profile.Build} }, confined(1536, 2, 1<<30, 0),
		},
	} {
		in := input(settings.Settings{})
		c.change(&in)
		if p, err := New(in); err != nil {
			t.Errorf("%s: %v", name, err)
		} else if got := policiesOf(*p); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s:\ngot  %+v\nwant %+v", name, got, c.want)
		}
	}
}

func TestMakingAndUsingAPlanChangesNothing(t *testing.T) {
	in := input(settings.Settings{Profile: profile.Build, DataDir: t.TempDir()})
	in.Spec.Linux.Resources.Unified = map[string]string{"memory.max": "100000000"}
	given := deepCopy(in.Spec)
	p, twin := mustPlan(t, in), mustPlan(t, in)
	if made, _ := os.ReadDir(in.Settings.DataDir); len(made) > 0 || !reflect.DeepEqual(deepCopy(in.Spec), given) {
		t.Errorf("planning made %v, and left the spec as %+v", made, in.Spec)
	}
	request, err := p.Request(limits(1, 1), "")
	if err != nil || *request.Spec.Linux.Resources.Memory.Limit != 1 || len(request.Confinement.Workload.Filter) == 0 {
		t.Fatalf("got %+v and %v", request, err)
	}
	if !reflect.DeepEqual(p, twin) {
		t.Error("the request has changed the plan")
	}
}

func TestRefusals(t *testing.T) {
	for want, change := range map[string]func(*Input){
		"did you mean io.csbx.profile": func(in *Input) { in.Spec.Annotations = map[string]string{"io.csbx.profil": "c-run"} },
		"unknown profile":              func(in *Input) { in.Settings.Profile = "c-walk" },
		"startContainer hook": func(in *Input) {
			in.Settings.Profile, in.Spec.Hooks = profile.Build, &specs.Hooks{StartContainer: []specs.Hook{{}}}
		},
		"as a sidecar": func(in *Input) { in.Pod.Joins, in.Checkpoint = true, &checkpoint.Image{} },
		"host network": func(in *Input) { in.Spec.Linux.Namespaces = nil },
		"cpuset":       func(in *Input) { in.Spec.Linux.Resources.CPU = &specs.LinuxCPU{Cpus: "x"} },
	} {
		in := input(settings.Settings{})
		change(&in)
		if _, err := New(in); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
