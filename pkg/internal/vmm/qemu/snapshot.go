package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

// A snapshot is a migration to a file that leaves the memory out. The memory
// is a file of csbx's own, which it copies. QEMU cannot map one read-only.

func newMemory(sizeMiB int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("guest-memory", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	memory := os.NewFile(uintptr(fd), "guest-memory")
	return memory, memory.Truncate(sizeMiB << 20)
}

// Snapshot implements [vmm.VM].
func (v *vm) Snapshot(ctx context.Context, dir string) error {
	// QEMU would not say why a write to the directory failed.
	state, err := newMemory(0)
	if err != nil {
		return err
	}
	defer state.Close()
	if err := v.qmp.migrate(ctx, "migrate", state); err != nil {
		return err
	}
	if err := vmm.SaveSparse(filepath.Join(dir, vmm.StateFile), state); err != nil {
		return err
	}
	return vmm.SaveSparse(filepath.Join(dir, vmm.MemoryFile), v.memory)
}

// Restore implements [vmm.Driver].
func (d Driver) Restore(ctx context.Context, config vmm.Config, dir string) (vmm.VM, error) {
	state, err := os.Open(filepath.Join(dir, vmm.StateFile))
	if err != nil {
		return nil, err
	}
	defer state.Close()
	memory, err := os.Open(filepath.Join(dir, vmm.MemoryFile))
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	v, err := d.start(config, true)
	if err != nil {
		return nil, err
	}
	// QEMU sets itself up meanwhile, and leaves the memory alone.
	if err = vmm.CopySparse(v.memory, memory); err == nil {
		err = v.qmp.migrate(ctx, "migrate-incoming", state)
	}
	if err != nil {
		return nil, v.process.Abandon(err)
	}
	return v, nil
}

// PrepareSave implements [vmm.Driver]. There is one file, for the devices' state.
func (Driver) PrepareSave(ctx context.Context, pid int, _ string) (vmm.Preparation, error) {
	state, err := newMemory(0)
	if err != nil {
		return vmm.Preparation{}, err
	}
	return vmm.Preparation{Files: vmm.SaverFiles{state}, Version: vmm.ProgramVersion(ctx, fmt.Sprintf("/proc/%d/exe", pid))}, nil
}

type saver struct {
	*vm
	state *os.File
}

// Saver implements [vmm.VM].
func (v *vm) Saver(files vmm.SaverFiles) (vmm.Saver, error) {
	if len(files) != 1 {
		files.Close()
		return nil, errors.New("the files for a snapshot are not QEMU's")
	}
	return saver{v, files[0]}, nil
}

func (s saver) Save(ctx context.Context) (vmm.Snapshot, error) {
	return vmm.Snapshot{State: s.state, Memory: s.memory}, s.qmp.migrate(ctx, "migrate", s.state)
}

func (s saver) Resume(ctx context.Context) error { return s.qmp.resume(ctx) }

func (s saver) Close() { s.state.Close() }
