package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// Annotations can only narrow what the operator set.
const (
	annotationPrefix  = "io.csbx."
	annotationProfile = profile.Annotation
	// EgressAnnotation lists all that a container may reach.
	EgressAnnotation = annotationPrefix + "egress.allow"
	annotationRoot   = annotationPrefix + "root"
)

// annotations returns those that are meant for csbx, the pod's included.
func (in Input) annotations() (map[string]string, error) {
	known, ours := []string{annotationProfile, EgressAnnotation, annotationRoot}, map[string]string{}
	for _, from := range []map[string]string{in.Pod.Annotations, in.Spec.Annotations} {
		for key, value := range from {
			if slices.Contains(known, key) {
				ours[key] = cmp.Or(value, ours[key])
			} else if strings.HasPrefix(key, annotationPrefix) {
				// A misspelt annotation would leave a container unconfined.
				return nil, fmt.Errorf("unknown annotation %q; did you mean %s?", key, stricttoml.Nearest(key, known))
			}
		}
	}
	return ours, nil
}

// choosePolicy returns what the operator and the annotations together ask for.
// The profile is nil for the bundle's own policy.
func choosePolicy(in Input) (*profile.Profile, egress.Config, error) {
	operator := in.Settings
	annotations, err := in.annotations()
	if err != nil {
		return nil, egress.Config{}, err
	}
	chosen, err := in.Host.SelectProfile(operator.Profile, annotations[annotationProfile])
	if err != nil {
		return nil, egress.Config{}, err
	}
	if chosen, err = narrowRoot(chosen, annotations[annotationRoot]); err != nil {
		return nil, egress.Config{}, fmt.Errorf("annotation %s: %w", annotationRoot, err)
	}
	allowed, accepted := operator.AllowEgress, egress.DefaultClients
	if chosen != nil {
		allowed, accepted = slices.Concat(allowed, chosen.Egress), chosen.Accept
	}
	rules, err := egress.Parse(allowed)
	if err != nil {
		return nil, egress.Config{}, err
	}
	restricted := operator.AllowEgress != nil || operator.Profile != ""
	wanted, annotated := annotations[EgressAnnotation]
	entries := strings.FieldsFunc(wanted, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	switch {
	case annotated && restricted:
		rules, err = rules.Narrow(entries)
	case annotated:
		rules, err = egress.Parse(entries) // Any list is narrower than none.
	case !restricted && chosen == nil:
		return nil, egress.Config{Accept: accepted}, nil // An update may bring a list.
	}
	if err != nil {
		return nil, egress.Config{}, fmt.Errorf("annotation %s: %w", EgressAnnotation, err)
	}
	allowed = rules.Strings()
	return chosen, egress.Config{Filtered: true, Allow: allowed, FromHost: operator.HostEgress && len(allowed) > 0, Accept: accepted}, nil
}

// narrowRoot returns the profile with the root that an annotation asks for.
func narrowRoot(chosen *profile.Profile, asked string) (*profile.Profile, error) {
	switch {
	case asked == "":
		return chosen, nil
	case asked != profile.RootDiscard:
		return nil, fmt.Errorf("its only value is %q, not %.64q", profile.RootDiscard, asked)
	case chosen == nil:
		return nil, fmt.Errorf("only a profile discards a root; add the annotation %s=%s", annotationProfile, profile.Build)
	}
	narrowed := *chosen
	narrowed.Disk.DiscardRoot = true
	return &narrowed, nil
}
