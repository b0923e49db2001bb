package container

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/tomlfile"
)

// Annotations can only narrow what the operator set.
const (
	annotationPrefix  = "io.csbx."
	annotationProfile = profile.Annotation
	annotationEgress  = annotationPrefix + "egress.allow"
)

// egressRules says where a VM's packets may go.
type egressRules struct {
	Filtered bool     `json:"filtered,omitempty"`
	Allow    []string `json:"allow,omitempty"`
}

// policy is what the operator and the annotations together ask for.
type policy struct {
	profile *profile.Profile // Nil for the bundle's own policy.
	egress  egressRules
}

func choosePolicy(operator *settings.Settings, annotations map[string]string) (p policy, err error) {
	known := []string{annotationProfile, annotationEgress}
	for key := range annotations {
		// A misspelt annotation would leave a container unconfined.
		if strings.HasPrefix(key, annotationPrefix) && !slices.Contains(known, key) {
			return p, fmt.Errorf("unknown annotation %q; did you mean %s?", key, tomlfile.Nearest(key, known))
		}
	}
	if p.profile, err = profile.Select(operator.Profile, annotations[annotationProfile]); err != nil {
		return p, err
	}
	allowed := operator.AllowEgress
	if p.profile != nil {
		allowed = slices.Concat(allowed, p.profile.Egress)
	}
	rules, err := egress.Parse(allowed)
	if err != nil {
		return p, err
	}
	restricted := operator.AllowEgress != nil || operator.Profile != ""
	wanted, annotated := annotations[annotationEgress]
	entries := strings.FieldsFunc(wanted, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	switch {
	case annotated && restricted:
		rules, err = rules.Narrow(entries)
	case annotated:
		rules, err = egress.Parse(entries) // Any list is narrower than none.
	case !restricted && p.profile == nil:
		return p, nil
	}
	if err != nil {
		return p, fmt.Errorf("annotation %s: %w", annotationEgress, err)
	}
	p.egress = egressRules{Filtered: true, Allow: rules.Strings()}
	return p, nil
}

// chooseMemberPolicy is for a container that joins a pod's VM, whose scratch
// disk and egress rules are settled. It inherits the pod's annotations.
func chooseMemberPolicy(operator *settings.Settings, annotations map[string]string, sandbox *record) (policy, error) {
	merged := map[string]string{}
	for _, from := range []map[string]string{sandbox.Annotations, annotations} {
		for key, value := range from {
			merged[key] = cmp.Or(value, merged[key])
		}
	}
	p, err := choosePolicy(operator, merged)
	switch rules := sandbox.VM.Egress; {
	case err != nil:
		return p, err
	case p.profile != nil && sandbox.Profile == "":
		return p, errors.New("a container of a pod can have a profile only if the pod has one; put the annotation on the pod")
	case p.profile == nil && sandbox.Profile != "":
		return p, fmt.Errorf("the pod runs under the profile %s, and this container has none; use the pod's runtime", sandbox.Profile)
	case p.egress.Filtered && (!rules.Filtered || !slices.Equal(p.egress.Allow, rules.Allow)):
		return p, errors.New("egress rules hold for a whole pod, and this container's differ from the pod's; put the annotation on the pod")
	}
	return p, nil
}
