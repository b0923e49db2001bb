package plan

import (
	"slices"

	"github.com/csbx/csbx/pkg/internal/mirror"
)

// mirrors is true only where an engine may ask, and where the host knows what the guest sees.
// A container that may mount changes that at will, and only such a one has a volume with an image.
func (p *Plan) mirrors(in Input) bool {
	return !p.ReadOnlyRoot && !p.MayMount() && in.Host.IsEngineLayer(in.Dir, p.Root)
}

// Mirror returns the container's files as the host has them. The first mounts are those of Guest.Mounts.
func (p *Plan) Mirror() (root mirror.Source, mounts []mirror.Mount) {
	for i, mount := range p.Guest.Mounts {
		mounts = append(mounts, mirror.Mount{Destination: mount.Destination})
		if share, ok := p.Shares[i]; ok && !share.Public {
			mounts[i].Source = &mirror.Source{Path: share.Source, Recursive: share.Recursive, ReadOnly: share.ReadOnly}
		}
	}
	for _, path := range slices.Concat(p.Guest.Linux.ReadonlyPaths, p.Guest.Linux.MaskedPaths) {
		mounts = append(mounts, mirror.Mount{Destination: path, Optional: true})
	}
	return mirror.Source{Path: p.Root, Recursive: true, ReadOnly: p.SealRoot}, mounts
}
