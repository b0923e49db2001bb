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
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/state"
)

// save is one checkpoint.
type save struct {
	*Sandbox
	first    *state.ContainerEntry
	draft    *checkpoint.Draft
	manifest checkpoint.Manifest
	snapshot monitor.Snapshot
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
			job := save{Sandbox: s, first: m.entry, draft: draft}
			if err := job.describe(m.entry.Path(checkpoint.RecipeFile)); err != nil {
				return err
			}
			return s.withMonitor(ctx, func(conn *net.UnixConn) error { return job.run(ctx, conn, stop) })
		})
	})
}

func (s *save) describe(recipePath string) error {
	recipe, err := os.ReadFile(recipePath)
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

func (s *save) run(ctx context.Context, conn *net.UnixConn, stop bool) error {
	driver, pid, err := s.findVMM()
	if err := cmp.Or(err, prepareScratchDir(filepath.Dir(s.SpoolPath))); err != nil {
		return err
	}
	prepared, err := driver.PrepareSave(ctx, pid, s.SpoolPath)
	if err != nil {
		return err
	}
	defer prepared.Base.Close()
	s.manifest.Host = checkpoint.LocalHost(prepared.Version)
	// The guest has a part in these steps, and none in the writing.
	patiently := func(step func() error) error {
		return cmp.Or(conn.SetDeadline(time.Now().Add(2*callPatience)), step(), conn.SetDeadline(time.Time{}))
	}
	saving := monitor.NewSaving(conn)
	err = patiently(func() error { return saving.Begin(prepared.Files) })
	if prepared.Files.Close(); err != nil {
		return err
	}
	defer func() { s.snapshot.Close() }()
	err = s.addAllButMemory(ctx, saving)
	addMemory := sync.OnceValue(func() error { return s.draft.Add(ctx, checkpoint.Memory, s.snapshot.Memory, prepared.Base) })
	if err == nil && (stop || !s.snapshot.MemoryLasts) {
		err = addMemory()
	}
	if err == nil && stop {
		if err = s.draft.Commit(s.manifest); err == nil {
			return saving.Stop()
		}
	}
	// A container that goes on need not wait for the rest.
	if err := cmp.Or(err, patiently(saving.Resume)); err != nil {
		return err
	}
	if err := addMemory(); err != nil {
		return err
	}
	return s.draft.Commit(s.manifest)
}

// addAllButMemory stops the VM.
func (s *save) addAllButMemory(ctx context.Context, saving monitor.Saving) (err error) {
	if err := s.add(ctx, checkpoint.Files, func(to *os.File) error { return s.saveFiles(ctx, to) }); err != nil {
		return err
	}
	// Nothing writes to the root of `do`.
	if s.manifest.Recipe == nil {
		err := s.add(ctx, checkpoint.Written, func(to *os.File) (err error) {
			s.manifest.Root, err = checkpoint.ListWritten(ctx, to, s.first.Rootfs, s.first.Created, s.first.Path(checkpoint.InheritedFile))
			return err
		})
		if err != nil {
			return err
		}
	}
	if s.snapshot, err = saving.Snapshot(); err != nil {
		return fmt.Errorf("take the VM's snapshot: %w", err)
	}
	s.manifest.WallClock = s.snapshot.WallClock
	if err = s.draft.Add(ctx, checkpoint.State, s.snapshot.State, nil); err == nil && s.snapshot.Disk != nil {
		err = s.draft.Add(ctx, checkpoint.Disk, s.snapshot.Disk, nil)
	}
	if err != nil {
		return err
	}
	return s.add(ctx, checkpoint.Stdio, func(to *os.File) error {
		_, err := to.Write(s.snapshot.Backlog)
		return err
	})
}

// add adds the part that write makes, unless that is empty.
func (s *save) add(ctx context.Context, part checkpoint.Part, write func(*os.File) error) error {
	fd, err := unix.MemfdCreate(string(part), unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "the checkpoint's "+string(part))
	defer file.Close()
	if err := write(file); err != nil {
		return err
	}
	if info, err := file.Stat(); err != nil || info.Size() == 0 {
		return err
	}
	return s.draft.Add(ctx, part, file, nil)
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
