package plan

import (
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/protocol/units"
)

// noteOverruled says which of the bundle's own limits have given way to the profile's.
func (p *Plan) noteOverruled(own specs.LinuxResources) error {
	own, err := bundle.Fold(own)
	if err != nil {
		return err
	}
	note := func(key, holds, asked string) string {
		line := fmt.Sprintf("the limit of %s in the profile %s holds, not the %s asked for; raise limits.%s in a profile file", holds, p.Profile, asked, key)
		p.Notes = append(p.Notes, line)
		return line
	}
	if m, holds := own.Memory, *p.Resources.Memory.Limit; m != nil && m.Limit != nil && *m.Limit > holds {
		p.Warnings = append(p.Warnings, note("memory", units.FormatSize(holds), units.FormatSize(*m.Limit)))
	}
	if c, holds := own.CPU, p.Resources.CPU; c != nil && c.Quota != nil && *c.Quota > *holds.Quota {
		cpus := func(quota int64) string { return fmt.Sprintf("%.4g", float64(quota)/float64(*holds.Period)) }
		p.Warnings = append(p.Warnings, note("cpus", cpus(*holds.Quota)+" CPUs", cpus(*c.Quota)))
	}
	if n, holds := own.Pids, *p.Resources.Pids.Limit; n != nil && n.Limit != nil && *n.Limit > holds {
		// Only for the log, since Podman asks for 2,048 by itself.
		note("pids", fmt.Sprint(holds, " processes"), fmt.Sprint(*n.Limit))
	}
	return nil
}
