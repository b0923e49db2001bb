package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/adhoc"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/state"
)

// CheckSavable refuses a container that is not alone in its sandbox, or that
// nothing could restore.
func (s *Sandbox) CheckSavable() error {
	switch vm := s.entry.VM; {
	case vm == nil:
		return fmt.Errorf("it runs in the VM of container %s, as a sidecar or in a pod", s.entry.VMOwner)
	case vm.PodResources != nil:
		return errors.New("it is the sandbox of a pod")
	case s.entry.Bundle == adhoc.BundleDir(filepath.Dir(filepath.Dir(vm.SpoolPath))):
		// The spool is in scratch/ of the data directory that the sandbox was made with.
		return errors.New("it was started by `do`, whose bundle ends with it, so nothing could restore it; start it from a bundle with `run --detach`")
	default:
		return nil
	}
}

// Save commits a checkpoint of the sandbox. Then the container goes on as it was,
// or with stop ends, unless that has failed. The caller holds its lock.
func (s *Sandbox) Save(ctx context.Context, draft *checkpoint.Draft, stop bool) error {
	vm := s.entry.VM
	pid, err := s.vmmPID()
	if err != nil {
		return err
	}
	if err := prepareScratchDir(filepath.Dir(vm.SpoolPath)); err != nil {
		return err
	}
	conn, err := s.dial(ctx, state.MonitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	kit, err := monitor.NewKit(ctx, vm.Origin.VMM, pid, vm.SpoolPath)
	if err != nil {
		return err
	}
	// The guest has a part in these steps, and none in the writing.
	patiently := func(step func() error) error {
		return cmp.Or(conn.SetDeadline(time.Now().Add(2*callPatience)), step(), conn.SetDeadline(time.Time{}))
	}
	saving := monitor.NewSaving(conn)
	err = patiently(func() error { return saving.Begin(kit) })
	if kit.Close(); err != nil {
		return err
	}
	err = s.write(ctx, saving, draft)
	if err == nil && stop {
		if err = draft.Commit(); err == nil {
			return saving.Stop()
		}
	}
	// A container that goes on need not wait for the disk.
	if err := cmp.Or(err, patiently(saving.Resume)); err != nil {
		return err
	}
	return draft.Commit()
}

func (s *Sandbox) write(ctx context.Context, saving monitor.Saving, draft *checkpoint.Draft) error {
	table, err := s.saveFiles(ctx)
	if err != nil {
		return err
	}
	defer table.Close()
	snapshot, err := saving.Snapshot()
	if err != nil {
		return fmt.Errorf("take the VM's snapshot: %w", err)
	}
	defer snapshot.Close()
	e, vm := s.entry, s.entry.VM
	manifest := checkpoint.Manifest{
		Container: e.ID, Created: time.Now().UTC(), Origin: *vm.Origin, Size: vm.Size, AddedMiB: vm.AddedMiB, OfferedMiB: vm.OfferedMiB,
		Profile: e.Profile, ProfileOrigin: vm.ProfileOrigin, Resources: e.Resources, WallClock: snapshot.WallClock,
	}
	if vm.Egress.Filtered {
		manifest.Egress = new(append([]string{}, vm.Egress.Allow...))
	}
	if manifest.CPU, err = checkpoint.LocalCPU(); err != nil {
		return err
	}
	parts := map[checkpoint.Part]*os.File{
		checkpoint.State: snapshot.State, checkpoint.Memory: snapshot.Memory, checkpoint.Disk: snapshot.Disk, checkpoint.Files: table,
	}
	if len(snapshot.Backlog) > 0 {
		stdio, err := newPart(checkpoint.Stdio)
		if err != nil {
			return err
		}
		defer stdio.Close()
		if _, err := stdio.Write(snapshot.Backlog); err != nil {
			return err
		}
		parts[checkpoint.Stdio] = stdio
	}
	return draft.Write(ctx, manifest, parts)
}

// newPart returns an empty file in memory.
func newPart(name checkpoint.Part) (*os.File, error) {
	fd, err := unix.MemfdCreate(string(name), unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), "the checkpoint's "+string(name)), nil
}

func (s *Sandbox) saveFiles(ctx context.Context) (*os.File, error) {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	files, err := s.dialFileServer(ctx)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	table, err := newPart(checkpoint.Files)
	if err != nil {
		return nil, err
	}
	if err := files.Save(ctx, string(s.entry.ProcessID), table); err != nil {
		return nil, errors.Join(err, table.Close())
	}
	return table, nil
}
