// Package preflight tries each thing that a sandbox needs from its host. A
// probe returns what it found, or an error that holds the remedy.
package preflight

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// Policy reads the settings that otherwise only a new container does.
func Policy(s *settings.Settings) error {
	if _, err := profile.Select(s.Profile, ""); err != nil {
		return err
	}
	_, err := egress.Parse(s.AllowEgress)
	return err
}

var firecrackerVersion = regexp.MustCompile(`^\w+ (v\d+\.\d+\.\d+\S*)`)

// FirecrackerProgram finds firecracker or jailer, as a sandbox would, and
// returns its path and its version, as far as it can tell them, also with an error.
func FirecrackerProgram(dir, name string) (path, version string, err error) {
	if path, err = firecracker.Find(dir, name); err != nil {
		return "", "", err
	}
	const replace = "replace it with an official release"
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	match := firecrackerVersion.FindSubmatch(output)
	if err != nil || match == nil {
		return path, "", failure.WithRemedy(fmt.Errorf("%s does not tell its version", path), replace)
	}
	if version = string(match[1]); firecracker.CheckVersion(version) != nil {
		return path, version, failure.WithRemedy(fmt.Errorf("%s is version %s", path, version), "install "+firecracker.MinimumVersion+" or later")
	}
	if program, err := elf.Open(path); err == nil {
		defer program.Close()
		if name == "firecracker" && slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
			return path, version, failure.WithRemedy(fmt.Errorf("%s is linked dynamically, and cannot run in its jail", path), replace)
		}
	}
	return path, version, nil
}

// GuestFiles checks the kind of the kernel and of the initramfs.
func GuestFiles(s *settings.Settings) (string, error) {
	kernel, initramfs, err := s.GuestFiles()
	if err != nil {
		return "", err
	}
	release, err := KernelRelease(kernel)
	if err != nil {
		return "", err
	}
	if info, err := os.Stat(initramfs); err != nil || info.Size() == 0 {
		return "", failure.WithRemedy(fmt.Errorf("the initramfs %s is empty", initramfs), "install csbx again")
	}
	return fmt.Sprintf("Linux %s in %s, with %s", release, kernel, initramfs), nil
}

// Modules looks for the disk with the guest kernel's modules.
func Modules(s *settings.Settings) (string, error) {
	_, initramfs, err := s.GuestFiles()
	if err != nil {
		return "", err
	}
	if modules := settings.ModulesBeside(initramfs); modules != "" {
		return modules, nil
	}
	return "", failure.WithRemedy(fmt.Errorf("there is no %s beside %s, so guests have no iptables, loop devices or Docker", guestboot.ModulesFile, initramfs),
		"install csbx again, or copy that file there")
}

var (
	bannerStart = []byte("Linux version ")
	bannerRest  = regexp.MustCompile(`^(\d[!-~]*) `)
)

// KernelRelease reads what `uname -r` prints under a kernel from its file.
func KernelRelease(path string) (string, error) {
	const window, longestBanner = 1 << 20, 128
	kernel, err := elf.Open(path)
	if err != nil {
		return "", failure.WithRemedy(fmt.Errorf("%s is not an uncompressed ELF kernel", path), "use a vmlinux, not a vmlinuz or bzImage")
	}
	defer kernel.Close()
	data := kernel.Section(".rodata")
	buffer := make([]byte, window+longestBanner)
	for offset := int64(0); data != nil && data.ReaderAt != nil && offset < int64(data.Size); offset += window {
		n, err := data.ReadAt(buffer, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return "", err
		}
		for _, rest := range bytes.Split(buffer[:n], bannerStart)[1:] {
			if match := bannerRest.FindSubmatch(rest); match != nil {
				return string(match[1]), nil
			}
		}
	}
	return "", failure.WithRemedy(fmt.Errorf("%s is not a Linux kernel", path), "correct the setting \"kernel\"")
}

// Cgroups looks for the controllers that bound a VM, in the tree at root.
func Cgroups(root string) (string, error) {
	version, needed := "v2", []string{"cpu", "memory", "pids"}
	listed, err := os.ReadFile(filepath.Join(root, "cgroup.controllers"))
	has := func(controller string) bool { return slices.Contains(strings.Fields(string(listed)), controller) }
	if err != nil {
		version, needed = "v1", append(needed, "devices")
		has = func(controller string) bool {
			_, err := os.Stat(filepath.Join(root, controller, "cgroup.procs"))
			return err == nil
		}
	}
	if missing := slices.DeleteFunc(slices.Clone(needed), has); len(missing) > 0 {
		return "", failure.WithRemedy(fmt.Errorf("%s lacks the controllers %s", root, strings.Join(missing, ", ")),
			"mount or delegate them, and take cgroup_disable= off the kernel's command line")
	}
	return version + " with " + strings.Join(needed, ", "), nil
}
