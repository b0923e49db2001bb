package sandbox

import (
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/state"
)

func wantRefusal(t *testing.T, name string, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want %q", name, err, want)
	}
}

func TestASidecarKeepsToItsOwner(t *testing.T) {
	list := func(entries ...string) egress.Config { return egress.Config{Filtered: true, Allow: entries} }
	for name, c := range map[string]struct {
		ownerProfile, profile string
		ownerEgress, egress   egress.Config
		want                  string
	}{
		"both plain":                 {},
		"the same profile":           {ownerProfile: "ci.toml", profile: "ci.toml"},
		"a narrower profile":         {ownerProfile: "c-build", profile: "c-run"},
		"a wider profile":            {ownerProfile: "c-build", profile: "c-debug", want: "could widen"},
		"no profile":                 {ownerProfile: "ci.toml", want: "with none could widen"},
		"a file for a built-in":      {ownerProfile: "c-debug", profile: "ci.toml", want: "could widen"},
		"a built-in for a file":      {ownerProfile: "ci.toml", profile: "c-run", want: "could widen"},
		"a built-in within the file": {ownerProfile: "ci.toml", profile: "c-run ci.toml"},
		"without the owner's file":   {ownerProfile: "c-run ci.toml", profile: "c-run", want: "could widen"},
		"only its own profile":       {profile: "c-run", want: "only if the container that it joins has a profile"},
		"no list":                    {ownerEgress: list("a.test")},
		"a longer list":              {ownerEgress: list("a.test"), egress: list("a.test", "b.test")},
		"a shorter list":             {ownerEgress: list("a.test"), egress: list(), want: "may reach more"},
		"only its own list":          {egress: list("a.test"), want: "may reach more"},
	} {
		owner := &state.Sandbox{ID: "x", Profile: c.ownerProfile, ProfileOrigin: strings.Fields(c.ownerProfile), Egress: c.ownerEgress}
		wantRefusal(t, name, checkSidecar(&plan.Plan{Profile: c.profile, ProfileOrigin: strings.Fields(c.profile), Egress: c.egress}, owner), c.want)
	}
}

func TestASidecarInheritsWhatNobodyChose(t *testing.T) {
	owner := &state.Sandbox{Profile: "c-build", Egress: egress.Config{Filtered: true, Allow: []string{"a.test", "b.test"}}}
	onlyProfile := map[string]string{profile.Annotation: "c-build"}
	for name, c := range map[string]struct {
		own, want map[string]string
		operator  settings.Settings
	}{
		"nothing":             {want: map[string]string{profile.Annotation: "c-build", plan.EgressAnnotation: "a.test,b.test"}},
		"an empty list":       {own: map[string]string{plan.EgressAnnotation: ""}, want: onlyProfile},
		"the operator's list": {operator: settings.Settings{AllowEgress: []string{}}, want: onlyProfile},
		"a pinned profile":    {operator: settings.Settings{Profile: "c-run"}},
	} {
		if got := inheritance(owner, c.own, &c.operator); !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestASidecarFindsItsOwner(t *testing.T) {
	root, pinned, left := state.Root(t.TempDir()), t.TempDir(), t.TempDir()
	self, parent := identify(t, os.Getpid()), identify(t, os.Getppid())
	add(t, root, state.Container{ID: "owner", StandIn: self, Status: "paused"}, &state.Sandbox{NetworkNamespace: pinned})
	add(t, root, state.Container{ID: "sidecar", StandIn: parent, Status: specs.StateRunning, Joined: "owner"}, nil)
	add(t, root, state.Container{ID: "stopped", StandIn: hostproc.Process{PID: 1}, Status: specs.StateRunning}, &state.Sandbox{NetworkNamespace: left})
	for path, want := range map[string]bool{
		fmt.Sprintf("/proc/%d/ns/net", self.PID): true, fmt.Sprintf("/proc/%d/ns/net", parent.PID): true, pinned: true,
		"/proc/1/ns/net": parent.PID == 1, left: false, "": false,
	} {
		spec := &specs.Spec{Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.NetworkNamespace, Path: path}}}}
		if s, err := findByNetwork(root, spec); err != nil || (s != nil) != want || want && s.ID != "owner" {
			t.Errorf("%q: got %+v and %v", path, s, err)
		}
	}
}
