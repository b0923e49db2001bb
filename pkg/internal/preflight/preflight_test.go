package preflight

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func tree(t *testing.T, files map[string]string) string {
	t.Helper()
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func expect(t *testing.T, found string, err error, want string) {
	t.Helper()
	if err != nil {
		found = err.Error()
	}
	if !strings.Contains(found, want) {
		t.Errorf("got %q, want %q", found, want)
	}
}

func TestCgroups(t *testing.T) {
	for want, files := range map[string]map[string]string{
		"v2 with":                  {"cgroup.controllers": "cpuset cpu io memory pids\n"},
		"controllers cpu, memory;": {"cgroup.controllers": "cpuset pids\n"},
		"v1 with":                  {"cpu/cgroup.procs": "", "memory/cgroup.procs": "", "pids/cgroup.procs": "", "devices/cgroup.procs": ""},
		"controllers devices;":     {"cpu/cgroup.procs": "", "memory/cgroup.procs": "", "pids/cgroup.procs": ""},
	} {
		found, err := Cgroups(tree(t, files))
		expect(t, found, err, want)
	}
}

func TestFirecrackerProgram(t *testing.T) {
	for script, want := range map[string]string{
		"echo Firecracker v1.17.0": "v1.17.0",
		"echo Firecracker v1.9.1":  "install 1.16.1 or later",
		"exit 1":                   "does not tell its version",
	} {
		_, version, err := FirecrackerProgram(tree(t, map[string]string{"firecracker": "#!/bin/sh\n" + script}), "firecracker")
		expect(t, version, err, want)
	}
}

func TestKernelRelease(t *testing.T) {
	release, err := KernelRelease(filepath.Join(tree(t, map[string]string{"vmlinuz": "MZ"}), "vmlinuz"))
	expect(t, release, err, "not an uncompressed ELF kernel")
	release, err = KernelRelease("/bin/sh")
	expect(t, release, err, "not a Linux kernel")

	cache := os.Getenv("CSBX_TEST_CACHE")
	if cache == "" {
		t.Skip("the rest needs Debian's kernel: run it through `make test`")
	}
	want, err := os.ReadFile(filepath.Join(cache, "kernel/debian/release"))
	if err != nil {
		t.Skipf("the rest needs `make build`: %v", err)
	}
	if release, err := KernelRelease(filepath.Join(cache, "kernel/debian/vmlinux")); err != nil || release+"\n" != string(want) {
		t.Errorf("got %q, %v; want %q", release, err, want)
	}
}
