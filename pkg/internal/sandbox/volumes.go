package sandbox

import (
	"errors"
	"fmt"

	"github.com/csbx/csbx/pkg/internal/disk"
)

// furnishVolumes gives an image to each volume that is to hold a real file
// system, and returns those that have one.
func (a *Arrival) furnishVolumes() (disks []int, err error) {
	wanted := a.place.plan
	for _, i := range wanted.Volumes {
		source, destination := wanted.Shares[i].Source, wanted.Guest.Mounts[i].Destination
		switch err := disk.Furnish(source); {
		case errors.Is(err, disk.ErrUnsuitable):
			a.sandbox.Note(fmt.Sprintf("the volume %s gets no file system of its own for %s: %v", source, destination, err))
		case err != nil:
			return nil, fmt.Errorf("make a file system for %s in the volume %s: %w", destination, source, err)
		default:
			disks = append(disks, i)
		}
	}
	return disks, nil
}
