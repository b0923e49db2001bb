package plan

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
)

func TestOnlyARootThatTheHostKnowsIsMirrored(t *testing.T) {
	admin := []string{"CAP_SYS_ADMIN"}
	for name, c := range map[string]struct {
		profile string
		change  func(*Input)
		want    bool
	}{
		"a layer":                 {"", func(*Input) {}, true},
		"a layer under a profile": {profile.Build, func(*Input) {}, true},
		"a user's bundle":         {"", func(in *Input) { in.Dir = "/bundle" }, false},
		"an overlay":              {profile.Build, func(in *Input) { in.Spec.Annotations = map[string]string{annotationRoot: "discard"} }, false},
		"a container that may mount": {"", func(in *Input) {
			in.Spec.Process.Capabilities = &specs.LinuxCapabilities{Bounding: admin, Permitted: admin, Effective: admin}
		}, false},
	} {
		in := input(settings.Settings{Profile: c.profile})
		in.Dir, in.Spec.Process.Capabilities = "/run/containerd/io.containerd.runtime.v2.task/default/id", &specs.LinuxCapabilities{}
		c.change(&in)
		p, err := New(in)
		if check(t, err); p.Mirrors != c.want {
			t.Errorf("%s: got %v", name, p.Mirrors)
		}
	}
}
