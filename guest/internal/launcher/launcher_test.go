package launcher

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

func fakeLauncher(t *testing.T) {
	launcherPath = filepath.Join(t.TempDir(), "launcher")
	if err := os.WriteFile(launcherPath, nil, 0o755); err != nil {
		t.Fatal(err)
	}
}

func TestPrepareRemovesTheImagesSymlink(t *testing.T) {
	fakeLauncher(t)
	dir, root := t.TempDir(), t.TempDir()
	link := filepath.Join(root, protocol.ConfinementDir)
	if err := os.Symlink("/tmp", link); err != nil {
		t.Fatal(err)
	}
	some := protocol.Policy{Filter: make([]byte, 8)}
	if err := Prepare(dir, &protocol.Confinement{Init: some, Workload: some, StepDown: some}, &specs.Spec{Root: &specs.Root{Path: root}}); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Lstat(link); err == nil {
		t.Error("the symlink is still there")
	}
	if info, err := os.Stat(filepath.Join(dir, "exec")); err != nil || info.Mode() != 0o111 {
		t.Errorf("the launcher is not execute-only: %v, %v", info, err)
	}
}

func TestPrepareRefusesAnEmptyFilter(t *testing.T) {
	fakeLauncher(t)
	if Prepare(t.TempDir(), &protocol.Confinement{}, &specs.Spec{Root: &specs.Root{Path: t.TempDir()}}) == nil {
		t.Error("no error")
	}
}

func TestWrapNarrowsAPrivilegedExec(t *testing.T) {
	for uid, want := range map[uint32][]string{0: {"CAP_DAC_OVERRIDE", ShieldName}, 1000: nil} {
		caps := []string{"CAP_DAC_OVERRIDE", "CAP_SYS_PTRACE"}
		p := &specs.Process{Args: []string{"sh"}, User: specs.User{UID: uid}, Capabilities: &specs.LinuxCapabilities{Bounding: caps, Permitted: caps, Ambient: caps}}
		Wrap(p, false)
		if !slices.Equal(p.Args, []string{Exec, "sh"}) || !p.NoNewPrivileges || !slices.Equal(p.Capabilities.Permitted, want) || len(p.Capabilities.Ambient) > 0 {
			t.Errorf("uid %d: got %v with %+v", uid, p.Args, p.Capabilities)
		}
	}
}

func TestCheckCommand(t *testing.T) {
	dir := t.TempDir()
	for name, mode := range map[string]os.FileMode{"tool": 0o755, "notes": 0o644} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, mode); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]string{
		"tool":      "",
		"./tool":    "",
		"notes":     `exec: "notes": executable file not found in $PATH`,
		"./notes":   `exec: "./notes": permission denied`,
		"./missing": `exec: "./missing": stat ./missing: no such file or directory`,
		"/":         `exec: "/": is a directory: permission denied`,
	} {
		p := &specs.Process{Args: []string{command}, Cwd: dir, Env: []string{"PATH=/nowhere", "PATH=/nowhere:" + dir}}
		Wrap(p, true)
		err := CheckCommand(os.Getpid(), p)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
}
