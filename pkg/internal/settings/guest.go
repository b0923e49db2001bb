package settings

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// GuestFiles returns the guest's kernel and initramfs. Unless configured, they
// are found relative to the running program, and a minimal kernel is preferred.
func (s *Settings) GuestFiles() (kernel, initramfs string, err error) {
	if kernel, err = findGuestFile("kernel", s.Kernel, "vmlinux-minimal", "vmlinux"); err != nil {
		return "", "", err
	}
	initramfs, err = findGuestFile("initramfs", s.Initramfs, "initramfs.cpio")
	return kernel, initramfs, err
}

// ModulesBeside returns the disk with the kernel's modules that belongs to an
// initramfs, or "" if there is none.
func ModulesBeside(initramfs string) string {
	if path := filepath.Join(filepath.Dir(initramfs), guestboot.ModulesFile); isFile(path) {
		return path
	}
	return ""
}

func findGuestFile(key, configured string, names ...string) (string, error) {
	if configured != "" {
		if !isFile(configured) {
			return "", failure.WithRemedy(fmt.Errorf("the guest's %s %s is missing", key, configured), fmt.Sprintf("correct the setting %q", key))
		}
		return configured, nil
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	built, installed := filepath.Join(self, "../guest"), filepath.Join(self, "../../lib/csbx")
	for _, dir := range []string{built, installed} {
		for _, name := range names {
			if path := filepath.Join(dir, name); isFile(path) {
				return path, nil
			}
		}
	}
	return "", failure.WithRemedy(fmt.Errorf("the guest's %s is in neither %s nor %s", key, built, installed),
		fmt.Sprintf("run `make build`, or set %q in %s", key, DefaultFile))
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}
