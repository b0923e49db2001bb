package container

import (
	"reflect"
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
		"an annotated list":    {annotations: annotations{annotationEgress: "a.example:443, b.example"}, want: listed},
		"an empty annotation":  {annotations: annotations{annotationEgress: ""}, want: []string{}},
		"a narrower list": {
			operator: settings.Settings{AllowEgress: listed}, annotations: annotations{annotationEgress: "b.example:22"}, want: []string{"b.example:22"},
		},
		"a wider list": {
			operator: settings.Settings{AllowEgress: listed}, annotations: annotations{annotationEgress: "a.example"}, refusal: annotationEgress,
		},
		"a list under a pinned profile": {
			operator: settings.Settings{Profile: "c-run"}, annotations: annotations{annotationEgress: "a.example"}, refusal: annotationEgress,
		},
		"a wider profile": {
			operator: settings.Settings{Profile: "c-run"}, annotations: annotations{annotationProfile: "c-debug"}, refusal: "c-debug",
		},
	} {
		got, err := choosePolicy(&c.operator, c.annotations)
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s: got %v, want a refusal of %q", name, err, c.refusal)
		}
		if err == nil && (got.egress.Filtered != (c.want != nil) || strings.Join(got.egress.Allow, " ") != strings.Join(c.want, " ")) {
			t.Errorf("%s: got %+v, want %q", name, got.egress, c.want)
		}
	}
}

func TestAMemberKeepsToItsPod(t *testing.T) {
	open := &record{VM: &vmRecord{}}
	confined := &record{
		Profile: "c-build", Annotations: map[string]string{annotationProfile: "c-build"}, VM: &vmRecord{Egress: egressRules{Filtered: true}},
	}
	if got, err := chooseMemberPolicy(&settings.Settings{}, nil, confined); err != nil || got.profile.Name != "c-build" {
		t.Errorf("a member did not inherit its pod's profile: %v", err)
	}
	for key, value := range map[string]string{annotationProfile: "c-run", annotationEgress: ""} {
		if _, err := chooseMemberPolicy(&settings.Settings{}, map[string]string{key: value}, open); err == nil {
			t.Errorf("%s was taken for one container of a pod that cannot enforce it", key)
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
