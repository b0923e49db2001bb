package plan

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/network/egress"
)

// addTerms adds the settings of the guest's that are not the bundle's own.
func (p *Plan) addTerms() {
	var flags []string
	for i := range p.Shares {
		mount := p.Guest.Mounts[i]
		for _, flag := range []string{"noexec", "nosuid", "nosymfollow"} {
			if slices.Contains(mount.Options, flag) {
				flags = append(flags, mount.Destination+" "+flag)
			}
		}
	}
	slices.Sort(flags)
	checkpoint.Set(p.Terms, checkpoint.BindFlags, flags)
	checkpoint.Set(p.Terms, checkpoint.RootFlags, p.RootFlags)
	checkpoint.Set(p.Terms, checkpoint.CommandLimits, p.Limits)
}

// copyLimits returns a spec's limits, in a form that later changes to it leave alone.
func copyLimits(spec *specs.Spec) (limits specs.LinuxResources) {
	text, _ := json.Marshal(spec.Linux.Resources) // They were JSON before.
	_ = json.Unmarshal(text, &limits)
	return limits
}

// Clone turns the plan into that of a container restored from a checkpoint. It
// has the saved VM, and of each limit the tighter one.
func (p *Plan) Clone(saved *checkpoint.Manifest) error {
	if len(p.Sockets) > 0 {
		return errors.New("a restored container cannot be given a socket of the host; take it out of forward_sockets")
	}
	p.Size, p.Disk, p.SpareMiB, p.Volumes = saved.Size, saved.Machine.Disk, saved.Machine.SpareMiB, nil
	p.WallClock = saved.WallClock
	if p.WriteBudget != nil && p.Disk != nil {
		p.WriteBudget = &WriteBudget{Bytes: p.Disk.Bytes, BytesPerSecond: p.Disk.BytesPerSecond}
	}
	if name := bundle.Exceeds(p.Resources, saved.Resources); name != "" {
		p.Notes = append(p.Notes, "the bundle's "+name+" is wider than the saved container's, whose limits hold")
	}
	if saved.Profile != "" {
		if err := p.undoProfileLimits(saved.Resources); err != nil {
			return err
		}
	}
	if p.Resources = bundle.Tighter(p.Resources, saved.Resources); p.Ceiling != nil {
		p.Ceiling = new(p.Resources)
		p.Ceiling.Unified = maps.Clone(p.Resources.Unified)
	}
	if saved.Egress == nil {
		return nil
	}
	allowed, err := egress.Parse(*saved.Egress)
	if err != nil {
		return err
	}
	if p.Egress.Filtered {
		wanted, err := egress.Parse(p.Egress.Allow)
		if err != nil {
			return err
		}
		allowed = wanted.Intersect(allowed)
	}
	list := allowed.Strings()
	if !p.Egress.Filtered || !slices.Equal(list, p.Egress.Allow) {
		p.Notes = append(p.Notes, "the egress list is cut to what the saved container's allowed")
	}
	p.Egress = Egress{Filtered: true, Allow: list, FromHost: p.Egress.FromHost && len(list) > 0}
	return nil
}

// undoProfileLimits leaves memory, pids and CPU to the bundle and the checkpoint. The
// latter has the profile's limits as they were, and a built-in one's may have changed.
func (p *Plan) undoProfileLimits(saved specs.LinuxResources) error {
	own, err := bundle.Fold(p.bundleLimits)
	if err != nil {
		return err
	}
	wanted, limits := bundle.Tighter(own, saved), &p.Resources
	if wanted.Memory != nil && limits.Memory != nil {
		limits.Memory.Limit, limits.Memory.Swap = wanted.Memory.Limit, wanted.Memory.Limit
		if reserved := limits.Memory.Reservation; reserved != nil && wanted.Memory.Limit != nil {
			limits.Memory.Reservation = new(min(*reserved, *wanted.Memory.Limit))
		}
	}
	if wanted.CPU != nil && limits.CPU != nil {
		limits.CPU.Quota, limits.CPU.Period = wanted.CPU.Quota, cmp.Or(wanted.CPU.Period, limits.CPU.Period)
	}
	limits.Pids = cmp.Or(wanted.Pids, limits.Pids)
	return nil
}
