package preflight

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/failure"
)

// Host reads the kernel's settings, from a tree that holds proc and sys. A fault
// of one stops no sandbox. Those but Inotify are Firecracker's advice for
// production hosts.
type Host struct{ Root string }

// read returns nothing for a setting that the kernel lacks.
func (h Host) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(h.Root, name))
	return strings.TrimSpace(string(text))
}

func (h Host) number(name string) (int, bool) {
	n, err := strconv.Atoi(h.read(name))
	return n, err == nil
}

// Inotify looks at the limits that hold for each user, and so for each sandbox.
func (h Host) Inotify() (string, error) {
	const stockInstances, usefulWatches = 128, 1 << 15
	instances, _ := h.number("proc/sys/fs/inotify/max_user_instances")
	watches, _ := h.number("proc/sys/fs/inotify/max_user_watches")
	tooFew := func(what string, has, wanted int) error {
		return failure.WithRemedy(fmt.Errorf("a user may have only %d %s, and files that a sandbox cannot watch are slow", has, what),
			fmt.Sprintf("set the sysctl fs.inotify.max_user_%s to %d or more", what, wanted))
	}
	if instances < stockInstances {
		return "", tooFew("instances", instances, stockInstances)
	}
	if watches < usefulWatches {
		return "", tooFew("watches", watches, usefulWatches)
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	if err != nil {
		return "", failure.WithRemedy(fmt.Errorf("this user can make no more instances (%w), and engines watch for OOM kills with them", err),
			"raise the sysctl fs.inotify.max_user_instances")
	}
	return fmt.Sprintf("%d instances and %d watches for each user", instances, watches), unix.Close(fd)
}

// Swap allows zram, which stays in memory.
func (h Host) Swap() (string, error) {
	_, areas, _ := strings.Cut(h.read("proc/swaps"), "\n")
	for area := range strings.Lines(areas) {
		if name := strings.Fields(area)[0]; !strings.HasPrefix(name, "/dev/zram") {
			return "", failure.WithRemedy(fmt.Errorf("a guest's memory can be left on %s", name), "run `swapoff -a`, unless it is encrypted")
		}
	}
	return "none on a disk", nil
}

// KSM looks whether the kernel merges equal pages.
func (h Host) KSM() (string, error) {
	if h.read("sys/kernel/mm/ksm/run") == "1" {
		return "", failure.WithRemedy(errors.New("equal pages are merged, which can tell a guest what others hold"), "write 2 to /sys/kernel/mm/ksm/run")
	}
	return "off", nil
}

// SMT looks whether cores run two threads at once.
func (h Host) SMT() (string, error) {
	if h.read("sys/devices/system/cpu/smt/active") == "1" {
		return "", failure.WithRemedy(errors.New("guests can share a core, which opens side channels"),
			"if they must be kept from each other's secrets, boot with nosmt")
	}
	return "off", nil
}

var favoursChanges = regexp.MustCompile(`(?m)^\S+ /sys/fs/cgroup cgroup2 \S*\bfavordynmods\b`)

// CgroupSpeed looks for what makes moving a process into a cgroup slow.
func (h Host) CgroupSpeed() (string, error) {
	if _, err := os.Stat(filepath.Join(h.Root, "sys/fs/cgroup/cgroup.controllers")); err != nil {
		return "", failure.WithRemedy(errors.New("on cgroup v1, VMs are slow to start and to restore"), "boot with systemd.unified_cgroup_hierarchy=1")
	}
	if strings.HasPrefix(h.read("proc/sys/kernel/osrelease"), "6.1.") && !favoursChanges.MatchString(h.read("proc/mounts")) {
		return "", failure.WithRemedy(errors.New("on Linux 6.1, VMs are slow to start without favordynmods"),
			"run `mount -o remount,favordynmods /sys/fs/cgroup`")
	}
	return "v2", nil
}

// Timer looks at the bound on the work of kvm-pit, a kernel thread for each VM
// that stays outside of the VM's cgroup.
func (h Host) Timer() (string, error) {
	const kernelDefault = 200
	period, loaded := h.number("sys/module/kvm/parameters/min_timer_period_us")
	switch {
	case !loaded:
		return "KVM is not loaded", nil
	case period <= kernelDefault:
		return "", failure.WithRemedy(fmt.Errorf("a guest's timer can wake a host thread every %d µs, outside of its CPU limit", period),
			"raise the kvm module's min_timer_period_us, or move each kvm-pit thread into its VM's cgroup")
	}
	return fmt.Sprintf("a guest's timer fires at most every %d µs", period), nil
}
