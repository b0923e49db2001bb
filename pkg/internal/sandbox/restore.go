package sandbox

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/protocol"
)

// part is the path of one of the checkpoint's, once that has been unpacked.
func (p *Pending) part(name checkpoint.Part) string { return filepath.Join(p.unpacked, string(name)) }

// unpack points a monitor at the checkpoint's VM. The pages are read in the
// caller's cgroup, since they are no one clone's.
func (p *Pending) unpack(ctx context.Context, config *monitor.Config) (err error) {
	if p.unpacked, err = p.placement.in.Checkpoint.Unpack(ctx, p.sandbox.UnpackedDir, p.sandbox.Monitor); err != nil {
		return err
	}
	if err := p.checkRoot(); err != nil {
		return err
	}
	config.CheckpointDir = p.unpacked
	if config.Machine.Modules != "" {
		// They must be those of the guest's kernel, whatever has been installed since.
		config.Machine.Modules = p.part(checkpoint.Disk)
	}
	return nil
}

// checkRoot refuses a root without the files that the saved container wrote to its own. It keeps
// their list for this container's own checkpoints.
func (p *Pending) checkRoot() error {
	list, err := os.ReadFile(p.part(checkpoint.Written))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	wanted := p.placement.Plan
	made := append(p.mountPoints(), protocol.ConfinementDir, wanted.Guest.Process.Cwd)
	if err := p.placement.in.Checkpoint.CheckRoot(wanted.Root, bytes.NewReader(list), made); err != nil {
		return err
	}
	return os.WriteFile(p.entry.Path(checkpoint.InheritedFile), list, 0o600)
}

func (p *Pending) mountPoints() (paths []string) {
	for _, mount := range p.placement.Plan.Guest.Mounts {
		paths = append(paths, mount.Destination)
	}
	return paths
}

// explainRestore adds what a checkpoint needs, if there is one, to a failure of the VM's start.
func (p *Pending) explainRestore(ctx context.Context, failure error) error {
	saved, operator := p.placement.in.Checkpoint, p.placement.in.Settings
	if saved == nil {
		return failure
	}
	program, _ := drivers.For(operator.VMM, operator.FirecrackerDir).Program() // Without one there is no version.
	return saved.Explain(failure, checkpoint.LocalHost(vmm.ProgramVersion(ctx, program)))
}

// restore gives a saved guest its files again, and makes its container this one.
func (p *Pending) restore(ctx context.Context, files *fileserver.Client, request protocol.CreateRequest) error {
	wanted, saved := p.placement.Plan, p.placement.in.Checkpoint
	table, err := os.Open(p.part(checkpoint.Files))
	if err != nil {
		return err
	}
	defer table.Close()
	if err := files.Expect(ctx, table); err != nil {
		return err
	}
	root, err := p.share(ctx, files, &request)
	if err != nil {
		return err
	}
	if err := files.Restore(ctx, p.mountPoints()); err != nil {
		return err
	}
	if wanted.SealRoot {
		if err := files.Seal(ctx, root); err != nil {
			return err
		}
	}
	p.log.Debug("phase: files exported")
	clone := &protocol.Clone{Container: p.id(), Resources: request.Spec.Linux.Resources}
	if name := wanted.Guest.Hostname; name != saved.Hostname {
		clone.Hostname = name
	}
	if _, err := call(ctx, p.sandbox, protocol.Attach, protocol.AttachRequest{Clone: clone}); err != nil {
		return err
	}
	return files.Conclude(ctx)
}
