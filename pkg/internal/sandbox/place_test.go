package sandbox

import (
	"reflect"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

func TestAMemberKeepsToItsPod(t *testing.T) {
	confine := func(owner *state.Record) {
		owner.Profile, owner.Ceiling, owner.VM.DiskPath = "c-build", &specs.LinuxResources{}, "/disk"
	}
	for want, change := range map[string]func(*plan.Plan, *state.Record){
		"":                          func(*plan.Plan, *state.Record) {},
		"only if the pod has one":   func(p *plan.Plan, _ *state.Record) { p.Disk = &vmm.Disk{} },
		"under the profile c-build": func(_ *plan.Plan, owner *state.Record) { confine(owner) },
		"egress rules":              func(p *plan.Plan, _ *state.Record) { p.Egress.Filtered = true },
		"outside of this sandbox":   func(p *plan.Plan, _ *state.Record) { p.Namespaces[specs.PIDNamespace] = "/proc/8/ns/pid" },
		"must join":                 func(p *plan.Plan, _ *state.Record) { p.Namespaces = nil },
		"does not fit": func(p *plan.Plan, _ *state.Record) {
			p.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(1 << 30))}
		},
	} {
		owner := &state.Record{ID: "pod", User: 70, StandIn: hostproc.Process{PID: 7}, VM: &state.VM{Size: bundle.Size{MemoryMiB: 256, CPUs: 1}}}
		wanted := &plan.Plan{Plan: bundle.Plan{Namespaces: map[specs.LinuxNamespaceType]string{specs.NetworkNamespace: "/proc/7/ns/net"}}}
		change(wanted, owner)
		var record state.Record
		err := (&Place{root: state.Root(t.TempDir()), owner: owner}).Admit(wanted, nil, &record)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if err == nil && (record.VM != nil || record.VMOwner != "pod" || record.User != 70) {
			t.Errorf("the member is placed as %+v", record)
		}
	}
}

func TestParseResolvers(t *testing.T) {
	var got []string
	for _, address := range parseResolvers(strings.NewReader("# nameserver ::2\nnameserver\t127.0.0.11\r\nnameserver x\nsearch a\nnameserver ::1")) {
		got = append(got, address.String())
	}
	if want := []string{"127.0.0.11", "::1"}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
