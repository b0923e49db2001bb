package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// save is one checkpoint.
type save struct {
	*Sandbox
	first    *state.ContainerEntry
	draft    *checkpoint.Draft
	manifest checkpoint.Manifest
	prepared vmm.Preparation
	// spool is nil for a VMM that hands over all of the memory.
	spool    *checkpoint.Spool
	snapshot monitor.Snapshot
	// lists are the parts that wait in memory until the VM has been saved.
	lists map[checkpoint.Part]*os.File
}

// spoolDir is that of a sandbox's [checkpoint.Spool], or empty if it can have none.
func spoolDir(s *state.Sandbox) string {
	if s.SpoolPath == "" {
		return ""
	}
	return s.SpoolPath + ".d"
}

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
			job := save{Sandbox: s, first: m.entry, draft: draft, lists: map[checkpoint.Part]*os.File{}}
			defer job.close()
			if err := job.describe(); err != nil {
				return err
			}
			return s.withMonitor(ctx, func(conn *net.UnixConn) error { return job.run(ctx, conn, stop) })
		})
	})
}

func (s *save) describe() error {
	recipe, err := os.ReadFile(s.first.Path(checkpoint.RecipeFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	s.manifest = checkpoint.Manifest{
		Container: s.ID, Created: time.Now().UTC(), Recipe: recipe, Size: s.size(),
		Profile: s.Profile, ProfileOrigin: s.ProfileOrigin, Resources: s.Resources, Accept: s.Egress.Accept,
	}
	if s.Egress.Filtered {
		s.manifest.Egress = new(append([]string{}, s.Egress.Allow...))
	}
	if s.manifest.Origin, err = s.origin(); err == nil {
		s.manifest.CPU, err = checkpoint.LocalCPU()
	}
	return err
}

func (s *save) close() {
	s.snapshot.Close()
	s.prepared.Close()
	for _, list := range s.lists {
		list.Close()
	}
	if s.spool != nil {
		s.spool.Close()
	}
	if s.Removed() {
		_ = os.RemoveAll(spoolDir(&s.Sandbox.Sandbox)) // A forced deletion may have come before it was made.
	}
}

func (s *save) prepare(ctx context.Context) error {
	driver, pid, err := s.findVMM()
	if err := cmp.Or(err, prepareScratchDir(filepath.Dir(s.SpoolPath))); err != nil {
		return err
	}
	if s.prepared, err = driver.PrepareSave(ctx, pid, s.SpoolPath); err != nil {
		return err
	}
	s.manifest.Host = checkpoint.LocalHost(s.prepared.Version)
	if s.prepared.MountMemory != nil {
		s.spool, err = checkpoint.OpenSpool(spoolDir(&s.Sandbox.Sandbox), s.User)
	}
	return err
}

func (s *save) run(ctx context.Context, conn *net.UnixConn, stop bool) error {
	if err := s.prepare(ctx); err != nil {
		return err
	}
	// The guest has a part in these steps, and none in the writing.
	patiently := func(step func() error) error {
		return cmp.Or(conn.SetDeadline(time.Now().Add(2*callPatience)), step(), conn.SetDeadline(time.Time{}))
	}
	saving := monitor.NewSaving(conn)
	err := patiently(func() error { return saving.Begin(s.prepared.Files) })
	if s.prepared.Files.Close(); err != nil {
		return err
	}
	if err = s.listFiles(ctx); err == nil {
		err = s.addVM(ctx, saving)
	}
	if err == nil && stop {
		if err = s.finish(ctx); err == nil {
			return saving.Stop()
		}
	}
	// A container that goes on need not wait for the rest.
	if err := cmp.Or(err, patiently(saving.Resume)); err != nil {
		return err
	}
	return s.finish(ctx)
}

func (s *save) listFiles(ctx context.Context) error {
	err := s.list(checkpoint.Files, func(to *os.File) error { return s.saveFiles(ctx, to) })
	// Nothing writes to the root of `do`.
	if err != nil || s.manifest.Recipe != nil {
		return err
	}
	return s.list(checkpoint.Written, func(to *os.File) (err error) {
		s.manifest.Root, err = checkpoint.ListWritten(ctx, to, s.first.Rootfs, s.first.Created, s.first.Path(checkpoint.InheritedFile))
		return err
	})
}

// addVM stops the VM, and adds what holds only until that goes on.
func (s *save) addVM(ctx context.Context, saving monitor.Saving) (err error) {
	// Any sooner, the file could get the snapshot of an earlier checkpoint that was killed.
	if s.spool != nil {
		if err := s.prepared.MountMemory(s.spool.Mount); err != nil {
			return fmt.Errorf("give the VMM a file for its snapshot: %w", err)
		}
	}
	if s.snapshot, err = saving.Snapshot(); err != nil {
		return fmt.Errorf("take the VM's snapshot: %w", err)
	}
	s.manifest.WallClock = s.snapshot.WallClock
	if s.spool != nil {
		err = s.spool.Seal(s.draft)
	} else {
		err = s.draft.Add(ctx, checkpoint.Memory, s.snapshot.Memory)
	}
	if err == nil {
		err = s.draft.Add(ctx, checkpoint.State, s.snapshot.State)
	}
	if err == nil && s.snapshot.Disk != nil {
		err = s.draft.Add(ctx, checkpoint.Disk, s.snapshot.Disk)
	}
	if err != nil {
		return err
	}
	return s.list(checkpoint.Stdio, func(to *os.File) error {
		_, err := to.Write(s.snapshot.Backlog)
		return err
	})
}

// finish leaves out the lists that are empty.
func (s *save) finish(ctx context.Context) error {
	for part, list := range s.lists {
		info, err := list.Stat()
		if err == nil && info.Size() > 0 {
			err = s.draft.Add(ctx, part, list)
		}
		if err != nil {
			return err
		}
	}
	if s.spool != nil {
		if err := s.spool.AddMemory(ctx, s.draft, s.prepared.Base); err != nil {
			return err
		}
	}
	return s.draft.Commit(s.manifest)
}

func (s *save) list(part checkpoint.Part, write func(*os.File) error) error {
	fd, err := unix.MemfdCreate(string(part), unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	s.lists[part] = os.NewFile(uintptr(fd), "the checkpoint's "+string(part))
	return write(s.lists[part])
}

func (s *save) saveFiles(ctx context.Context, table *os.File) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	files, err := s.dialFileServer(ctx)
	if err != nil {
		return err
	}
	defer files.Close()
	return files.Save(ctx, string(s.first.ProcessID), table)
}
