package plan

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/internal/settings"
)

func TestAnnotationsOnlyNarrow(t *testing.T) {
	type annotations = map[string]string
	listed := []string{"a.example:443", "b.example"}
	for name, c := range map[string]struct {
		operator    settings.Settings
		annotations annotations
		want        []string // Nil for an unfiltered network.
		refusal     string
	}{
		"nothing":              {},
		"a list":               {operator: settings.Settings{AllowEgress: listed}, want: listed},
		"an empty list":        {operator: settings.Settings{AllowEgress: []string{}}, want: []string{}},
		"a pinned profile":     {operator: settings.Settings{Profile: "c-run"}, want: []string{}},
		"an annotated profile": {annotations: annotations{annotationProfile: "c-run"}, want: []string{}},
		"an annotated list":    {annotations: annotations{EgressAnnotation: "a.example:443, b.example"}, want: listed},
		"an empty annotation":  {annotations: annotations{EgressAnnotation: ""}, want: []string{}},
		"a narrower list": {
			operator: settings.Settings{AllowEgress: listed}, annotations: annotations{EgressAnnotation: "b.example:80"}, want: []string{"b.example:80"},
		},
		"a wider list": {
			operator: settings.Settings{AllowEgress: listed}, annotations: annotations{EgressAnnotation: "a.example"}, refusal: EgressAnnotation,
		},
		"a list under a pinned profile": {
			operator: settings.Settings{Profile: "c-run"}, annotations: annotations{EgressAnnotation: "a.example"}, refusal: EgressAnnotation,
		},
		"a wider profile": {
			operator: settings.Settings{Profile: "c-run"}, annotations: annotations{annotationProfile: "c-debug"}, refusal: "c-debug",
		},
	} {
		in := input(c.operator)
		in.Spec.Annotations = c.annotations
		got, err := New(in)
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s: got %v, want a refusal of %q", name, err, c.refusal)
		}
		if err == nil && (got.Egress.Filtered != (c.want != nil) || strings.Join(got.Egress.Allow, " ") != strings.Join(c.want, " ")) {
			t.Errorf("%s: got %+v, want %q", name, got.Egress, c.want)
		}
	}
}

func TestOnlyAListWithEntriesOpensTheHostsNetwork(t *testing.T) {
	for name, c := range map[string]struct {
		operator settings.Settings
		want     bool
	}{
		"a list":        {settings.Settings{HostEgress: true, AllowEgress: []string{"a.example"}}, true},
		"an empty list": {settings.Settings{HostEgress: true, Profile: "c-build"}, false},
		"no list":       {settings.Settings{HostEgress: true}, false},
		"an engine":     {settings.Settings{AllowEgress: []string{"a.example"}}, false},
	} {
		if got, err := New(input(c.operator)); err != nil || got.Egress.FromHost != c.want {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestTheRootAnnotationOnlyDiscards(t *testing.T) {
	for _, c := range []struct{ profile, value, refusal string }{
		{"c-build", "discard", ""},
		{"c-build", "", ""},
		{"c-build", "keep", `its only value is "discard"`},
		{"", "discard", "only a profile discards a root"},
	} {
		in := input(settings.Settings{Profile: c.profile})
		in.Spec.Annotations = map[string]string{annotationRoot: c.value}
		got, err := New(in)
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%+v: got %v", c, err)
		}
		if err == nil && got.confining.Disk.DiscardRoot != (c.value != "") {
			t.Errorf("%+v: got %+v", c, got.confining.Disk)
		}
	}
}

func TestTheHostMayConnectUnlessAProfileNamesOthers(t *testing.T) {
	file := filepath.Join(t.TempDir(), "p.toml")
	check(t, os.WriteFile(file, []byte("extends = 'c-build'\nnetwork.accept = ['10.0.0.0/8']"), 0o600))
	for pinned, want := range map[string]string{"": "host", "c-build": "host", file: "10.0.0.0/8"} {
		if got, err := New(input(settings.Settings{Profile: pinned})); err != nil || got.Egress.Accept.String() != want {
			t.Errorf("%q: got %+v, %v", pinned, got, err)
		}
	}
}
