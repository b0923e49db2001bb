package plan

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
)

// termsOf adds to the bundle's own settings the others that a guest takes on.
func (p *Plan) termsOf(spec *specs.Spec) checkpoint.Terms {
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
	terms := checkpoint.TermsOf(spec)
	checkpoint.Set(terms, checkpoint.BindFlags, flags)
	checkpoint.Set(terms, checkpoint.RootFlags, p.RootFlags)
	checkpoint.Set(terms, checkpoint.CommandLimits, p.Limits)
	return terms
}

// restore refuses a checkpoint that cannot be this container's, and otherwise cuts the plan to fit.
func (p *Plan) restore(in Input) error {
	if in.Pod.Joins || in.Pod.Resources != nil {
		return errors.New("a checkpoint is a whole VM, and cannot be restored in a pod or as a sidecar")
	}
	cpu, err := in.Host.CPU()
	if err != nil {
		return err
	}
	err = in.Checkpoint.Admit(checkpoint.Request{VMM: in.Settings.VMM, CPU: cpu, Terms: p.Terms, Profile: p.Profile, ProfileOrigin: p.ProfileOrigin})
	if err != nil {
		return err
	}
	err = p.clone(&in.Checkpoint.Manifest, *in.Spec.Linux.Resources)
	// This is the operator's bound, and no default.
	if most := int64(in.Settings.MaxMemory) >> 20; most > 0 {
		p.Size.UnlimitedMiB = min(p.Size.UnlimitedMiB, most)
	}
	return err
}

// clone gives the plan the saved VM, and of each limit the tighter one. own are the
// bundle's limits, before a profile has narrowed them.
func (p *Plan) clone(saved *checkpoint.Manifest, own specs.LinuxResources) error {
	if len(p.Sockets) > 0 {
		return errors.New("a restored container cannot be given a socket of the host; take it out of forward_sockets")
	}
	p.Size, p.Disk, p.Volumes = saved.Size, saved.Machine.Disk, nil
	p.WallClock = saved.WallClock
	if name := bundle.Exceeds(p.Resources, saved.Resources); name != "" {
		p.Notes = append(p.Notes, "the bundle's "+name+" is wider than the saved container's, whose limits hold")
	}
	if saved.Profile != "" {
		if err := p.undoProfileLimits(own, saved.Resources); err != nil {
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
	p.Egress = egress.Config{Filtered: true, Allow: list, FromHost: p.Egress.FromHost && len(list) > 0, Accept: p.Egress.Accept.Intersect(saved.Accept)}
	return nil
}

// undoProfileLimits leaves memory, pids and CPU to the bundle and the checkpoint. The
// latter has the profile's limits as they were, and a built-in one's may have changed.
func (p *Plan) undoProfileLimits(own, saved specs.LinuxResources) error {
	own, err := bundle.Fold(own)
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
