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
	for want, change := range map[string]func(*plan.Plan, *state.Sandbox){
		"":                          func(*plan.Plan, *state.Sandbox) {},
		"only if the pod has one":   func(p *plan.Plan, _ *state.Sandbox) { p.Disk = &vmm.Disk{} },
		"under the profile c-build": func(_ *plan.Plan, pod *state.Sandbox) { pod.Profile = "c-build" },
		"egress rules":              func(p *plan.Plan, _ *state.Sandbox) { p.Egress.Filtered = true },
		"outside of this sandbox":   func(p *plan.Plan, _ *state.Sandbox) { p.Namespaces[specs.PIDNamespace] = "/proc/8/ns/pid" },
		"must join":                 func(p *plan.Plan, _ *state.Sandbox) { p.Namespaces = nil },
		"network.accept": func(p *plan.Plan, pod *state.Sandbox) {
			p.Egress.Filtered, pod.Egress.Filtered, pod.Egress.Accept.Host = true, true, true
		},
		"does not fit": func(p *plan.Plan, _ *state.Sandbox) {
			p.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(1 << 30))}
		},
	} {
		pod := &state.Sandbox{ID: "pod", User: 70, Monitor: hostproc.Process{PID: 7}, Size: state.Size{MemoryMiB: 256, CPUs: 1}}
		wanted := &plan.Plan{Split: bundle.Split{Namespaces: map[specs.LinuxNamespaceType]string{specs.NetworkNamespace: "/proc/7/ns/net"}}}
		change(wanted, pod)
		p := &Placement{Plan: wanted, root: state.Root(t.TempDir()), sandbox: pod}
		wantRefusal(t, want, p.admit(checkPodMember), want)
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
