// Package profiles tests the C profiles on real VMs.
package profiles

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

//go:embed probes
var probeFiles embed.FS

// probeDir returns a folder with a program for each probe. They are names of
// one static binary, so that a VM reads the C library only once.
func probeDir(t *testing.T) string {
	t.Helper()
	paths, err := fs.Glob(probeFiles, "probes/*.c")
	fixture.Check(t, err)
	work, digest := t.TempDir(), sha256.New()
	var names []string
	dispatch := "#define _GNU_SOURCE\n#include <string.h>\nint main(int argc, char **argv) {\n"
	for _, path := range paths {
		source, err := probeFiles.ReadFile(path)
		fixture.Check(t, err)
		name := strings.TrimSuffix(filepath.Base(path), ".c")
		names = append(names, name)
		digest.Write(append([]byte(name), source...))
		fixture.WriteFile(t, filepath.Join(work, name+".c"), fmt.Sprintf("#define main probe_%s\n%s", name, source), 0o644)
		dispatch += fmt.Sprintf("int probe_%[1]s(void); if (!strcmp(basename(argv[0]), %[1]q)) return probe_%[1]s();\n", name)
	}
	dir := fixture.Cached(fmt.Sprintf("probes-%.6x", digest.Sum(nil)))
	if _, err := os.Stat(dir); err == nil {
		return dir
	}

	draft, err := os.MkdirTemp(fixture.Cached(), "probes-draft")
	fixture.Check(t, err)
	fixture.WriteFile(t, filepath.Join(work, "main.c"), dispatch+"return 127; }\n", 0o644)
	fixture.ShellIn(t, work, `umask 022; chmod 755 "$1"; gcc -static -pthread -o "$1/all" *.c`, draft)
	for _, name := range names {
		fixture.Check(t, os.Symlink("all", filepath.Join(draft, name)))
	}
	fixture.Check(t, os.Rename(draft, dir))
	return dir
}

// small gives the tests one size of VM, and so one snapshot to start from.
const small = "limits.memory = '64m'\nlimits.cpus = 1\ndisk.size = '16m'"

// confine puts a bundle under a profile, with the probes in /probes. Further
// lines make it a file that extends the profile.
func confine(t *testing.T, b *fixture.Bundle, profile string, lines ...string) *fixture.Bundle {
	t.Helper()
	if len(lines) > 0 {
		b.ExtendProfile(profile, lines...)
	} else {
		b.Flags = append(b.Flags, "--profile", profile)
	}
	b.Bind(probeDir(t), "/probes", "ro")
	return b
}

// report is the JSON of `csbx-runtime report`, as its users would declare it.
type report struct {
	Profile, Outcome, Cause, Verdict string
	ExitStatus                       int
	CPUSeconds, WallSeconds          float64
	PeakMemoryBytes                  int64
	Events                           []event
}

type event struct {
	Kind, Detail, Command string
	PID                   int
}

func reportOf(t *testing.T, b *fixture.Bundle) report {
	t.Helper()
	return fixture.Decode[report](t, b.Must("report", b.ID))
}

// has reports whether the program met that guard.
func (r report) has(kind, detail, program string) bool {
	const commandLength = 15
	return slices.ContainsFunc(r.Events, func(e event) bool {
		return e.Kind == kind && e.Detail == detail && e.PID > 0 && e.Command == program[:min(len(program), commandLength)]
	})
}

func wantOutput(t *testing.T, got fixture.Result, want string) {
	t.Helper()
	if strings.Join(strings.Fields(got.Stdout), " ") != want {
		t.Errorf("want %q, got %v", want, got)
	}
}
