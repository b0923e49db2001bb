// Package systemd runs csbx where systemd starts the engine and makes the
// cgroups, as it does on most hosts.
package systemd

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	busybox = "docker.io/library/busybox:latest"
	// bootID tells kernels apart, where host and guest have one version.
	bootID = "/proc/sys/kernel/random/boot_id"
)

// host has csbx in /usr/local/bin, and Debian's Docker with its units in /usr.
type host struct{ *daemon.Host }

func newHost(t *testing.T) host {
	t.Helper()
	if !fixture.InLab() {
		t.Skip("systemd needs a machine of its own: run `make test-firecracker LAB=1`")
	}
	h := host{daemon.NewHost(t)}
	h.Must(t, "sh", "-ec", `
		mount -t overlay -o "lowerdir=$0/usr:/usr" usr /usr
		mount -t tmpfs none /usr/local/bin
		ln -st /usr/local/bin "$1"/csbx-runtime "$1"/containerd-shim-*
		groupadd --force docker`, daemon.Cached(t, "engines/sid"), filepath.Dir(daemon.Bin(t, "csbx-runtime")))
	h.StartSystemd(t)
	return h
}

func (h host) property(t *testing.T, unit, name string) string {
	t.Helper()
	return h.Must(t, "systemctl", "show", "--value", "--property", name, unit)
}

// wantSandboxIn checks that a unit holds the VMM, and that the kernel has the
// unit's limits. It returns the memory limit.
func (h host) wantSandboxIn(t *testing.T, unit string) int {
	t.Helper()
	cgroup := "/sys/fs/cgroup" + h.property(t, unit, "ControlGroup")
	commands := h.Must(t, "sh", "-c", `for pid in $(cat "$0/cgroup.procs"); do cat /proc/$pid/comm; done`, cgroup)
	if !slices.Contains(strings.Fields(commands), "firecracker") {
		t.Errorf("%s holds only %q", unit, commands)
	}
	for name, file := range map[string]string{"MemoryMax": "memory.max", "TasksMax": "pids.max"} {
		fixture.Expect(t, file, h.Must(t, "cat", cgroup+"/"+file), h.property(t, unit, name))
	}
	limit, err := strconv.Atoi(h.property(t, unit, "MemoryMax"))
	fixture.Check(t, err)
	return limit
}

func (h host) awaitEnd(t *testing.T, unit string) {
	t.Helper()
	daemon.Eventually(t, unit+" to go", func() bool { return h.property(t, unit, "LoadState") == "not-found" })
	h.awaitNoVM(t)
}

func (h host) awaitNoVM(t *testing.T) {
	t.Helper()
	daemon.Eventually(t, "every VMM to end", func() bool { return h.Run(t, "", "pgrep", "firecracker").Status == 1 })
}

// install registers csbx with the engines, and runs the command that this prints
// for one of them.
func (h host) install(t *testing.T, command string) {
	t.Helper()
	if printed := h.Must(t, "/usr/local/bin/csbx-runtime", "install"); !strings.Contains(printed, command) {
		t.Fatalf("install does not say %q:\n%s", command, printed)
	}
	h.Must(t, "sh", "-c", command)
}
