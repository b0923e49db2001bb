package plan

import (
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
)

// Update returns a container's limits before and after an update, in one
// spelling. It refuses to loosen the ceiling that a profile has set, if any.
func Update(saved, update specs.LinuxResources, ceiling *specs.LinuxResources, profile string) (before, after specs.LinuxResources, err error) {
	// An earlier release saved limits as they were spelt.
	if before, err = bundle.Fold(saved); err != nil {
		return before, after, err
	}
	if after, err = bundle.Fold(bundle.Merge(before, update)); err != nil || ceiling == nil {
		return before, after, err
	}
	most, err := bundle.Fold(*ceiling)
	if limit := bundle.Exceeds(after, most); limit != "" {
		err = fmt.Errorf("under the profile %s, an update cannot loosen the %s; create a new container", profile, limit)
	}
	return before, after, err
}
