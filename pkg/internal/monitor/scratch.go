package monitor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/disk"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// createScratchDisk makes the empty file. What it must hold depends on how the guest starts.
func createScratchDisk(config vmm.Config) error {
	file, err := os.OpenFile(config.DiskPath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("make the scratch disk: %w", err)
	}
	return errors.Join(file.Chown(config.User, config.User), file.Close())
}

// formatScratchDisk is for a guest that boots.
func formatScratchDisk(config vmm.Config) error {
	return fillScratchDisk(config, func(file *os.File) error { return disk.FormatScratch(file, config.Disk.Bytes) })
}

// copyScratchDisk is for a guest that is restored from dir, and has its disk mounted.
func copyScratchDisk(config vmm.Config, dir string) error {
	return fillScratchDisk(config, func(to *os.File) error {
		from, err := os.Open(filepath.Join(dir, vmm.DiskFile))
		if err != nil {
			return err
		}
		defer from.Close()
		// Some file systems can share the blocks until they are written.
		if unix.IoctlFileClone(int(to.Fd()), int(from.Fd())) == nil {
			return nil
		}
		return vmm.CopySparse(to, from)
	})
}

func fillScratchDisk(config vmm.Config, fill func(*os.File) error) error {
	if config.Disk == nil {
		return nil
	}
	// Only an earlier guest's data is cut off. ext4 writes a file out on close if
	// it was truncated, even from nothing.
	flags := os.O_WRONLY | os.O_TRUNC
	if info, err := os.Stat(config.DiskPath); err == nil && info.Size() == 0 {
		flags = os.O_WRONLY
	}
	file, err := os.OpenFile(config.DiskPath, flags, 0)
	if err == nil {
		err = errors.Join(fill(file), file.Close())
	}
	if err != nil {
		return fmt.Errorf("fill the scratch disk in %s: %w", filepath.Dir(config.DiskPath), err)
	}
	return nil
}
