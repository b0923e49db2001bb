package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// expectNothingLeft looks for a container's state, cgroup, mounts and
// processes. All of its processes were in that cgroup.
func expectNothingLeft(t *testing.T, b *fixture.Bundle) {
	t.Helper()
	for _, root := range []string{b.StateRoot, "/sys/fs/cgroup", filepath.Join(fixture.DataDir(), "scratch")} {
		_ = filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error {
			if strings.Contains(filepath.Base(path), b.ID) {
				t.Errorf("%s is left", path)
			}
			return nil
		})
	}
	if mounts := fixture.ReadFile(t, "/proc/self/mountinfo"); strings.Contains(mounts, b.ID) {
		t.Errorf("a mount is left:\n%s", mounts)
	}
}

func withoutNamespace(kind specs.LinuxNamespaceType) func(*testing.T, *fixture.Bundle) {
	return func(_ *testing.T, b *fixture.Bundle) {
		linux := b.Spec.Linux
		linux.Namespaces = slices.DeleteFunc(linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
	}
}

func withSettings(settings string) func(*testing.T, *fixture.Bundle) {
	return func(_ *testing.T, b *fixture.Bundle) {
		b.Env = []string{"CSBX_KERNEL="}
		b.Configure(settings)
	}
}

func TestAFailedCreateSaysWhyAndLeavesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*testing.T, *fixture.Bundle)
		config string
		words  []string
		// usersFault is for failures that an engine must report as 126 or 127.
		usersFault bool
	}{
		"malformed config": {config: "{\n  \"root\": oops", words: []string{"config.json:2:11", "correct"}},
		"oversized config": {config: strings.Repeat(" ", 3<<20), words: []string{"limit of 2 MiB"}},
		"missing root": {
			change: func(_ *testing.T, b *fixture.Bundle) { b.Spec.Root.Path = "absent" },
			words:  []string{"root directory", "/absent is missing", "create it"},
		},
		"missing mount source": {
			change: func(_ *testing.T, b *fixture.Bundle) { b.Bind(b.Dir+"/absent", "/w") },
			words:  []string{"mount source", "/absent is missing"},
		},
		"host network": {change: withoutNamespace(specs.NetworkNamespace), words: []string{"host network", "bridge"}},
		"host pids":    {change: withoutNamespace(specs.PIDNamespace), words: []string{"pid namespace"}},
		"host device": {
			change: func(_ *testing.T, b *fixture.Bundle) { b.Bind("/dev/kmsg", "/dev/kmsg") },
			words:  []string{"host device /dev/kmsg"},
		},
		"misspelt annotation": {
			change: func(_ *testing.T, b *fixture.Bundle) {
				b.Spec.Annotations = map[string]string{"io.csbx.profil": "c-run"}
			},
			words: []string{"did you mean io.csbx.profile"},
		},
		"missing VMM": {
			change: func(t *testing.T, b *fixture.Bundle) {
				b.Env = []string{"CSBX_VMM=firecracker", "CSBX_FIRECRACKER_DIR=" + t.TempDir()}
			},
			words: []string{"no firecracker", "--vmm qemu"},
		},
		"missing kernel": {change: withSettings(`kernel = "/absent/vmlinux"`), words: []string{"kernel /absent/vmlinux is missing"}},
		"kernel that does not boot": {
			change: withSettings(`kernel = "/etc/passwd"`), words: []string{"did not boot", "last output"},
		},
		"guest that does not boot in time": {
			change: func(_ *testing.T, b *fixture.Bundle) {
				// It waits for a root device that never comes.
				b.Flags, b.Env = []string{"--warm-start=false"}, []string{"CSBX_BOOT_TIMEOUT=50ms", "CSBX_KERNEL_ARGS=rdinit=/absent root=/dev/vdz rootwait"}
			},
			words: []string{"did not boot within 50ms", "boot_timeout"},
		},
		"failing hook": {
			change: func(_ *testing.T, b *fixture.Bundle) {
				b.Spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/absent/hook"}}}
			},
			words: []string{"createRuntime hook", "/absent/hook"},
		},
		"missing command": {
			change: func(_ *testing.T, b *fixture.Bundle) { b.Spec.Process.Args = []string{"absent"} },
			words:  []string{"executable file not found"}, usersFault: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := fixture.Idle(t)
			if c.change != nil {
				c.change(t, b)
			}
			b.Save()
			if c.config != "" {
				fixture.WriteFile(t, b.Dir+"/config.json", c.config, 0o644)
			}
			// Call returns only when nothing holds the container's stdio.
			result := b.Call("create", "--pid-file", b.Dir+"/pid", b.ID)
			expectRefusal(t, result, c.words...)
			for _, phrase := range []string{"no such file or directory", "permission denied", "executable file not found"} {
				if !c.usersFault && strings.Contains(result.Stderr, phrase) {
					t.Errorf("an engine would blame the user's command for %q", result.Stderr)
				}
			}
			expectNothingLeft(t, b)
			for _, path := range []string{b.Dir + "/pid", filepath.Join(fixture.DataDir(), "reports", b.ID+".jsonl")} {
				if _, err := os.Lstat(path); err == nil {
					t.Errorf("%s is left", path)
				}
			}
		})
	}
}

func TestAnUnusableIDIsRefused(t *testing.T) {
	b := fixture.Idle(t)
	b.Save()
	for _, id := range []string{"", ".", "..", "../escape", "a b", "a\nb", strings.Repeat("x", 300)} {
		expectRefusal(t, b.Call("create", id), "invalid container ID")
	}
	if _, err := os.Stat(b.StateRoot); err == nil {
		t.Error("a refused id made the state root")
	}
}
