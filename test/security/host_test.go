package security

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// role is a kind of host process, as a pattern for its command line.
type role string

const (
	monitor    role = `^csbx-monitor`
	standIn    role = `^csbx-standin`
	fileServer role = `^csbx-fileserver`
	vmm        role = `^\S*(qemu-system|firecracker)`
)

func proc(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

// statusOf parses a status file of /proc. It is empty for a process that is gone.
func statusOf(path string) map[string]string {
	content, _ := os.ReadFile(path)
	fields := map[string]string{}
	for line := range strings.Lines(string(content)) {
		name, value, _ := strings.Cut(line, ":")
		fields[name] = strings.Join(strings.Fields(value), " ")
	}
	return fields
}

func alive(pid int) bool {
	status := statusOf(proc(pid, "status"))
	return len(status) > 0 && (!strings.HasPrefix(status["State"], "Z") || status["Threads"] != "1")
}

func commandLine(pid int) string {
	content, _ := os.ReadFile(proc(pid, "cmdline"))
	return strings.ReplaceAll(string(content), "\x00", " ")
}

// descendants lists the living processes below the test, parents first. The
// test is a subreaper, so none can slip away.
func descendants() []int {
	children := map[string][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			parent := statusOf(proc(pid, "status"))["PPid"]
			children[parent] = append(children[parent], pid)
		}
	}
	found := []int{os.Getpid()}
	for i := 0; i < len(found); i++ {
		found = append(found, children[strconv.Itoa(found[i])]...)
	}
	return slices.DeleteFunc(found[1:], func(pid int) bool { return !alive(pid) })
}

func processes() (lines []string) {
	for _, pid := range descendants() {
		lines = append(lines, fmt.Sprint(pid, " ", commandLine(pid)))
	}
	return lines
}

// lookFor returns the test's process in a role, or 0.
func lookFor(r role) int {
	pattern := regexp.MustCompile(string(r))
	for _, pid := range descendants() {
		if pattern.MatchString(commandLine(pid)) {
			return pid
		}
	}
	return 0
}

func find(t *testing.T, r role) int {
	t.Helper()
	pid := lookFor(r)
	if pid == 0 {
		t.Fatalf("no process matches %s", r)
	}
	return pid
}

// expectBoundedMemory checks the most that a helper has ever had resident,
// which includes the pages of the runtime's own program.
func expectBoundedMemory(t *testing.T, roles ...role) {
	t.Helper()
	const limitKiB = 160 << 10 // What the host's cgroup sets aside for the helpers.
	for _, r := range roles {
		peak, err := strconv.Atoi(strings.TrimSuffix(statusOf(proc(find(t, r), "status"))["VmHWM"], " kB"))
		if t.Logf("%s peaked at %d MiB", r, peak>>10); err != nil || peak > limitKiB {
			t.Errorf("%s took %d KiB (%v), and may take %d", r, peak, err, limitKiB)
		}
	}
}

// pinNetwork gives a bundle a network namespace that outlives it, as a CRI
// runtime does. Its one wire leads back into it.
func pinNetwork(t *testing.T, b *fixture.Bundle) {
	path := filepath.Join(b.Dir, "netns")
	fixture.WriteFile(t, path, "", 0o600)
	fixture.OnHost(t, "unshare", "--net="+path, "sh", "-ec",
		"ip link add eth0 type veth peer name eth1; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip link set eth1 up")
	t.Cleanup(func() { fixture.Check(t, unix.Unmount(path, unix.MNT_DETACH)) })
	b.Join(specs.NetworkNamespace, path)
}

// holdings lists what containers can hold of the host: processes, mounts,
// scratch disks and, for each bundle, state, cgroups, links and rules.
func holdings(t *testing.T, bundles ...*fixture.Bundle) []string {
	t.Helper()
	var held []string
	add := func(kind, lines string) {
		for line := range strings.Lines(lines) {
			held = append(held, kind+" "+strings.TrimSpace(line))
		}
	}
	add("process", strings.Join(processes(), "\n"))
	add("mount", fixture.ReadFile(t, "/proc/self/mountinfo"))
	disks, _ := filepath.Glob(filepath.Join(fixture.DataDir(), "scratch", "*"))
	add("disk", strings.Join(disks, "\n"))
	for _, b := range bundles {
		if _, err := os.Stat(filepath.Join(b.StateRoot, b.ID)); err == nil {
			add("state", b.ID)
		}
		add("cgroup", strings.Join(cgroupsNamed(b.ID), "\n"))
		for _, namespace := range b.Spec.Linux.Namespaces {
			if namespace.Path != "" {
				links := fixture.OnHost(t, "nsenter", "--net="+namespace.Path, "ip", "-brief", "link")
				add("link", regexp.MustCompile(` .*`).ReplaceAllString(links, ""))
				add("rules", fixture.OnHost(t, "nsenter", "--net="+namespace.Path, "nft", "list", "tables"))
			}
		}
	}
	return held
}

func cgroupsNamed(name string) (paths []string) {
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == name {
			paths = append(paths, path)
		}
		return nil // Others' cgroups come and go.
	})
	return paths
}

// watchHost notes the host's holdings. The function that it returns checks
// that there are no others.
func watchHost(t *testing.T, bundles ...*fixture.Bundle) func() {
	before := holdings(t, bundles...)
	return func() {
		t.Helper()
		for _, held := range heldBeyond(t, before, bundles...) {
			t.Errorf("left behind: %s", held)
		}
	}
}

func heldBeyond(t *testing.T, before []string, bundles ...*fixture.Bundle) []string {
	t.Helper()
	return slices.DeleteFunc(holdings(t, bundles...), func(held string) bool { return slices.Contains(before, held) })
}
