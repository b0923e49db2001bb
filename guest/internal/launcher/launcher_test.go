package launcher

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/guest/internal/sanitizer"
	"github.com/csbx/csbx/pkg/protocol"
)

func fakeLauncher(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "launcher")
	if err := os.WriteFile(path, nil, 0o755); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestTheLaunchersHeaderAgrees(t *testing.T) {
	source := "#include \"launcher.h\"\n"
	for name, want := range map[string]string{
		"INIT": Init, "EXEC": Exec, "RUN": Run, "POLICY_SUFFIX": Suffix, "SOCKET": Socket, "NO_WAITER": NoWaiter, "SCRATCH_OPTION": ScratchOption,
		"HOME": protocol.ConfinementDir, "SCRATCH": Scratch, "UNCONFINED": unconfined,
		"SANITIZE": Sanitize, "SANITIZER_DEFAULTS": sanitizer.DefaultsDir, "NO_LEAK_CHECK": sanitizer.NoLeakCheck, "NO_SYMBOLIZER": sanitizer.NoSymbolizer,
		"KEEP_CORES": sanitizer.KeepCores, "ABORT_AT_LIMIT": sanitizer.AbortAtLimit, "FOR_AFL": sanitizer.ForAFL,
	} {
		source += fmt.Sprintf("_Static_assert(__builtin_strcmp(%s, %q) == 0, %[1]q);\n", name, want)
	}
	var header policyHeader
	var reply Reply
	for name, want := range map[string]uintptr{
		"SHIELD": Shield, "OWN_USER": OwnUser, "OWN_GROUP": OwnGroup, "MAX_REQUEST": MaxRequest, "GATE_FD": gateFD, "UNCONFINED_FD": unconfinedFD,
		"REFUSED": uintptr(Refused), "GRANTED": uintptr(Granted), "ALLOWED": uintptr(Allowed), "ENDED": uintptr(Ended), "CONCLUDED": uintptr(Concluded),

		"sizeof(struct policy_header)":              uintptr(binary.Size(header)),
		"offsetof(struct policy_header, may_trace)": unsafe.Offsetof(header.MayTrace),
		"offsetof(struct policy_header, may_fork)":  unsafe.Offsetof(header.MayFork),
		"offsetof(struct policy_header, length)":    unsafe.Offsetof(header.Length),
		"sizeof(struct reply)":                      uintptr(binary.Size(reply)),
		"offsetof(struct reply, value)":             unsafe.Offsetof(reply.Value),
		"offsetof(struct reply, text_length)":       unsafe.Offsetof(reply.TextLength),
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", name, want)
	}
	// This makes go test run the test again when the header changes.
	if _, err := os.Stat("../../launcher/agent.h"); err != nil {
		t.Fatal(err)
	}
	gcc := exec.Command("gcc", "-fsyntax-only", "-D_GNU_SOURCE", "-I../../launcher", "-xc", "-")
	gcc.Stdin = strings.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestPrepareRemovesTheImagesSymlink(t *testing.T) {
	dir, root := t.TempDir(), t.TempDir()
	link := filepath.Join(root, protocol.ConfinementDir)
	if err := os.Symlink("/tmp", link); err != nil {
		t.Fatal(err)
	}
	some := protocol.Policy{Filter: make([]byte, 8)}
	if err := Prepare(fakeLauncher(t), dir, &protocol.Confinement{Init: some, Workload: some, StepDown: some}, &specs.Spec{Root: &specs.Root{Path: root}}); err != nil {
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
	if Prepare(fakeLauncher(t), t.TempDir(), &protocol.Confinement{}, &specs.Spec{Root: &specs.Root{Path: t.TempDir()}}) == nil {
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
