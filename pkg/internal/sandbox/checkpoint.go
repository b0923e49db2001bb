package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/protocol"
)

// Checkpoint saves the sandbox of a container that is alone in it. Then the container
// goes on as it was, or with stop ends, unless that has failed. The caller holds its
// lock. A container that comes to join meanwhile waits for the sandbox's.
func (m *Member) Checkpoint(ctx context.Context, dir string, stop bool) error {
	return m.with(func(s *Sandbox) error {
		return s.locked(ctx, func() error {
			switch others := s.others(m.entry.ID); {
			case !m.isFirst():
				return fmt.Errorf("it runs in the VM of container %s, as a sidecar or in a pod", s.ID)
			case s.Pod:
				return errors.New("it is the sandbox of a pod")
			case len(others) > 0:
				return fmt.Errorf("an exec or a sidecar is running: container %s; stop that first", others[0].ID)
			}
			draft, err := checkpoint.NewDraft(dir)
			if err != nil {
				return err
			}
			defer draft.Close()
			return s.withMonitor(ctx, func(conn *net.UnixConn) error { return s.checkpoint(ctx, conn, m.entry.ProcessID, draft, stop) })
		})
	})
}

func (s *Sandbox) checkpoint(ctx context.Context, conn *net.UnixConn, first protocol.ProcessID, draft *checkpoint.Draft, stop bool) error {
	driver, pid, err := s.findVMM()
	if err := cmp.Or(err, prepareScratchDir(filepath.Dir(s.SpoolPath))); err != nil {
		return err
	}
	files, err := driver.OpenSaverFiles(ctx, pid, s.SpoolPath)
	if err != nil {
		return err
	}
	// The guest has a part in these steps, and none in the writing.
	patiently := func(step func() error) error {
		return cmp.Or(conn.SetDeadline(time.Now().Add(2*callPatience)), step(), conn.SetDeadline(time.Time{}))
	}
	saving := monitor.NewSaving(conn)
	err = patiently(func() error { return saving.Begin(files) })
	if files.Close(); err != nil {
		return err
	}
	err = s.write(ctx, saving, first, draft)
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

func (s *Sandbox) write(ctx context.Context, saving monitor.Saving, first protocol.ProcessID, draft *checkpoint.Draft) error {
	table, err := s.saveFiles(ctx, first)
	if err != nil {
		return err
	}
	defer table.Close()
	snapshot, err := saving.Snapshot()
	if err != nil {
		return fmt.Errorf("take the VM's snapshot: %w", err)
	}
	defer snapshot.Close()
	manifest := checkpoint.Manifest{
		Container: s.ID, Created: time.Now().UTC(), Size: s.size(), AddedMiB: s.AddedMiB, OfferedMiB: s.OfferedMiB,
		Profile: s.Profile, ProfileOrigin: s.ProfileOrigin, Resources: s.Resources, WallClock: snapshot.WallClock,
	}
	if s.Egress.Filtered {
		manifest.Egress = new(append([]string{}, s.Egress.Allow...))
	}
	if manifest.Origin, err = s.origin(); err != nil {
		return err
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

func (s *Sandbox) saveFiles(ctx context.Context, first protocol.ProcessID) (*os.File, error) {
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
	if err := files.Save(ctx, string(first), table); err != nil {
		return nil, errors.Join(err, table.Close())
	}
	return table, nil
}
