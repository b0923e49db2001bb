package mounts

import (
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/loopdisk"
	"github.com/csbx/csbx/pkg/protocol"
)

// Disk is a disk, and where a container has it.
type Disk struct {
	*loopdisk.Disk
	Destination string
}

// mountDisks points binds away from their volumes, at the images in them.
func (s *Set) mountDisks(request *protocol.CreateRequest) error {
	s.onRelease(func() error { s.ReleaseDisks(); return nil })
	for _, i := range request.Disks {
		mount := &request.Spec.Mounts[i]
		d, err := s.from.Disks.Mount(mount.Source)
		if err != nil {
			return fmt.Errorf("the file system in the volume at %s: %w", mount.Destination, err)
		}
		mount.Source, s.Disks = d.Dir, append(s.Disks, Disk{d, mount.Destination})
	}
	return nil
}

// DiskDestinations returns where the container has each device.
func (s *Set) DiskDestinations() map[string]string {
	destinations := map[string]string{}
	for _, d := range s.Disks {
		destinations[d.Device] = d.Destination
	}
	return destinations
}

// ReleaseDisks returns once the disks are written, with the destinations of those
// that could not be.
func (s *Set) ReleaseDisks() (failed []string) {
	for _, d := range s.Disks {
		if err := s.from.Disks.Release(d.Disk); err != nil {
			logrus.Warnf("write %s to the host: %v", d.Destination, err)
			failed = append(failed, d.Destination)
		}
	}
	s.Disks = nil
	return failed
}
