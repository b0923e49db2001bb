package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/balloon"
	"github.com/csbx/csbx/guest/internal/modules"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

const (
	moduleDir = "/modules"
	inert     = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// switchRoot stacks a bind mount of the initramfs on itself. pivot_root
// refuses the kernel's own root mount, and this way nothing is copied.
func switchRoot() error {
	const stage = "/root"
	if err := mount("/", stage, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := os.Chdir(stage); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root mount: %w", err)
	}
	if err := unix.Chroot("."); err != nil {
		return fmt.Errorf("enter the root mount: %w", err)
	}
	return os.Chdir("/")
}

func mountSystem() error {
	return errors.Join(
		mount("proc", "/proc", "proc", inert, ""),
		mount("sysfs", "/sys", "sysfs", inert, ""),
		mount("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, "nsdelegate,favordynmods"),
		mount("devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, ""),
		mount("tmpfs", "/run", "tmpfs", 0, "mode=755"),
		// libcontainer stages a mount with the option tmpcopyup there.
		os.MkdirAll("/tmp", 0o755),
	)
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

// loadModules loads the initramfs's modules in name order. They belong to the
// default kernel; a kernel with no module support has its drivers built in,
// and any other says what it lacks when the agent first needs it.
func loadModules() error {
	files, err := filepath.Glob(moduleDir + "/*.ko")
	if err != nil {
		return err
	}
	for _, path := range files {
		err := insert(path)
		if errors.Is(err, unix.ENOSYS) {
			break
		}
		if err != nil {
			fmt.Println("csbx: init:", err)
		}
	}
	return os.RemoveAll(moduleDir)
}

func insert(path string) error {
	if strings.HasSuffix(path, "-"+balloon.Module+".ko") {
		return balloon.LoadDetached(func() error { return modules.Insert(path) })
	}
	return modules.Insert(path)
}

// offerModules lets the kernel ask for the other modules, if the VM has them.
func offerModules() error {
	helper := "\n"
	if os.Getenv(guestboot.ModulesVariable) != "" {
		helper = modprobePath
		if err := os.Symlink("/init", helper); err != nil {
			return err
		}
	}
	return setKernel("/proc/sys/kernel/modprobe", helper)
}

// keepBinaryFormats mounts binfmt_misc once the kernel has it, as a host's init
// does. The kernel forgets all handlers when the last mount goes, and the tools
// that register them unmount theirs.
func keepBinaryFormats() error {
	const dir = "/run/binfmt_misc"
	known, err := os.ReadFile("/proc/filesystems")
	if err != nil || !strings.Contains(string(known), "\tbinfmt_misc\n") {
		return err
	}
	if _, err := os.Stat(dir + "/register"); err == nil {
		return nil
	}
	// Another modprobe may have been quicker.
	if err := mount("binfmt_misc", dir, "binfmt_misc", inert, ""); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return nil
}

func tuneKernel() error {
	for path, value := range map[string]string{
		// Inherited by the agent and the relay: a sandbox cannot do without them.
		"/proc/self/oom_score_adj": "-1000",
		// An OOM kill prints its victim, and not every process, on a slow console.
		"/proc/sys/vm/oom_dump_tasks": "0",
		// By default a mapping larger than all memory fails. A VM is only just
		// larger than its container's limit, so that would refuse reservations
		// that the host grants, and turn an OOM kill into ENOMEM.
		"/proc/sys/vm/overcommit_memory": "1",
		// These scale with memory, and a small VM gets less than programs expect.
		"/proc/sys/fs/file-max":                 "1048576",
		"/proc/sys/fs/inotify/max_user_watches": "65536",
	} {
		if err := setKernel(path, value); err != nil {
			return err
		}
	}
	return nil
}

// setKernel changes a setting, if this kernel has it.
func setKernel(path, value string) error {
	if err := os.WriteFile(path, []byte(value), 0); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
