package sandbox

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/protocol"
)

// Restore has the container come from a checkpoint, and cuts its plan to fit. It
// comes before [Place.Admit], and makes nothing.
func (p *Place) Restore(image *checkpoint.Image, wanted *plan.Plan, operator *settings.Settings) error {
	if p.owner != nil || p.Pod.Resources != nil {
		return errors.New("a checkpoint is a whole VM, and cannot be restored in a pod or as a sidecar")
	}
	cpu, err := checkpoint.LocalCPU()
	if err != nil {
		return err
	}
	err = image.Admit(checkpoint.Request{VMM: operator.VMM, CPU: cpu, Terms: wanted.Terms, Profile: wanted.Profile, ProfileOrigin: wanted.ProfileOrigin})
	if err != nil {
		return err
	}
	p.image = image
	return wanted.Clone(&image.Manifest)
}

// part is the path of one of the checkpoint's, once that has been unpacked.
func (p *Place) part(name checkpoint.Part) string { return filepath.Join(p.unpacked, string(name)) }

// unpack points a monitor at the checkpoint's VM. The pages are read in the
// caller's cgroup, since they are no one clone's.
func (p *Place) unpack(ctx context.Context, config *monitor.Config) (err error) {
	if p.unpacked, err = p.image.Unpack(ctx, p.settings.UnpackedDir()); err != nil {
		return err
	}
	config.CheckpointDir = p.unpacked
	if config.Machine.Modules != "" {
		// They must be those of the guest's kernel, whatever has been installed since.
		config.Machine.Modules = p.part(checkpoint.Disk)
	}
	return nil
}

// restore gives a saved guest its files again, and makes its container this one.
func (a *Arrival) restore(ctx context.Context, files *fileserver.Client, request protocol.CreateRequest) error {
	wanted, saved := a.place.plan, a.place.image
	table, err := os.Open(a.place.part(checkpoint.Files))
	if err != nil {
		return err
	}
	defer table.Close()
	if err := files.Expect(ctx, table); err != nil {
		return err
	}
	root, err := a.share(ctx, files, &request)
	if err != nil {
		return err
	}
	var mountPoints []string
	for _, mount := range wanted.Guest.Mounts {
		mountPoints = append(mountPoints, mount.Destination)
	}
	if err := files.Restore(ctx, mountPoints); err != nil {
		return err
	}
	if wanted.SealRoot {
		if err := files.Seal(ctx, root); err != nil {
			return err
		}
	}
	a.sandbox.log.Debug("phase: files exported")
	clone := &protocol.Clone{Container: a.sandbox.ID(), Resources: wanted.Guest.Linux.Resources}
	if name := wanted.Guest.Hostname; name != saved.Hostname {
		clone.Hostname = name
	}
	if _, err := Call(ctx, a.sandbox, protocol.Attach, protocol.AttachRequest{Clone: clone}); err != nil {
		return err
	}
	return files.Conclude(ctx)
}
