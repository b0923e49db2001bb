// Package modules loads the kernel's modules from the read-only disk that a VM
// without a profile has. Nothing touches that disk until a module is wanted.
package modules

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// device is the VM's only disk. Under a profile that is the scratch disk, and
// the kernel loads nothing.
const device = "/dev/vda"

// Mount puts the modules at [guestboot.ModulesDir], unless they are there.
func Mount() error {
	if err := os.MkdirAll(guestboot.ModulesDir, 0o755); err != nil {
		return err
	}
	err := unix.Mount(device, guestboot.ModulesDir, "ext4", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	if errors.Is(err, unix.ENOENT) {
		return errors.New("the guest has no kernel modules; install " + guestboot.ModulesFile + " beside its initramfs")
	}
	if err != nil && !errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("mount the kernel's modules: %w", err)
	}
	return nil
}

// Load loads all that answers to a module's name or alias, and what that needs.
func Load(name string) error {
	if isLoaded(name) {
		return nil
	}
	var system unix.Utsname
	if err := errors.Join(Mount(), unix.Uname(&system)); err != nil {
		return err
	}
	dir := filepath.Join(guestboot.ModulesDir, unix.ByteSliceToString(system.Release[:]))
	index, err := readIndex(os.DirFS(dir))
	if err != nil {
		return fmt.Errorf("%s is not for the guest's kernel: %w", guestboot.ModulesFile, err)
	}
	found := index.find(name)
	if len(found) == 0 {
		return fmt.Errorf("the guest's kernel has no module %s", name)
	}
	// Of several that share an alias, some are for other CPUs.
	var errs []error
	for _, module := range found {
		if err := insertAll(dir, index.files(module)); err != nil {
			errs = append(errs, err)
		}
	}
	if len(errs) < len(found) {
		return nil
	}
	return errors.Join(errs...)
}

func insertAll(dir string, files []string) error {
	for _, file := range files {
		if isLoaded(nameOf(file)) {
			continue
		}
		if err := Insert(filepath.Join(dir, file)); err != nil {
			return err
		}
	}
	return nil
}

// isLoaded spares the kernel from unpacking a module only to find that it has it.
func isLoaded(name string) bool {
	state, _ := os.ReadFile("/sys/module/" + canonical(name) + "/initstate")
	return string(state) == "live\n"
}

// Insert loads the module in a file, which may be compressed.
func Insert(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	flags := 0
	if filepath.Ext(path) != ".ko" {
		flags = unix.MODULE_INIT_COMPRESSED_FILE
	}
	// The wait for another who loads the same file ends at any signal.
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.FinitModule(int(file.Fd()), "", flags)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return &os.PathError{Op: "load", Path: path, Err: err}
	}
	return nil
}

// Forbid keeps the kernel from loading any further module, for good.
func Forbid() error {
	err := os.WriteFile("/proc/sys/kernel/modules_disabled", []byte("1"), 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil // This kernel has no modules.
	}
	return err
}
