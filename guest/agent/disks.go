package main

import (
	"fmt"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/loopdisk"
	"github.com/csbx/csbx/pkg/protocol"
)

// mountedDisk is a disk, and where a container has it.
type mountedDisk struct {
	*loopdisk.Disk
	destination string
}

// mountDisks points binds away from their volumes, at the images in them.
func (c *container) mountDisks(request *protocol.CreateRequest) error {
	c.onRelease(func() error { c.releaseDisks(0); return nil })
	for _, i := range request.Disks {
		mount := &request.Spec.Mounts[i]
		d, err := c.sandbox.disks.Mount(mount.Source)
		if err != nil {
			return fmt.Errorf("the file system in the volume at %s: %w", mount.Destination, err)
		}
		mount.Source, c.disks = d.Dir, append(c.disks, mountedDisk{d, mount.Destination})
	}
	return nil
}

// diskDestinations returns where the container has each device.
func (c *container) diskDestinations() map[string]string {
	destinations := map[string]string{}
	for _, d := range c.disks {
		destinations[d.Device] = d.destination
	}
	return destinations
}

// releaseDisks returns the container's status once its disks are written. As
// with any write that is lost, that is then no success.
func (c *container) releaseDisks(status int) int {
	for _, d := range c.disks {
		err := c.sandbox.disks.Release(d.Disk)
		if err == nil {
			continue
		}
		logrus.Warnf("write %s of %s to the host: %v", d.destination, c.id, err)
		if c.watch != nil {
			c.watch.EmitOwn(protocol.Event{Kind: protocol.EventDiskFull, Detail: d.destination})
		}
		if status == 0 {
			status = 128 + int(unix.SIGBUS)
		}
	}
	c.disks = nil
	return status
}
