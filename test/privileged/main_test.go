// Package privileged tests the jobs that need a whole kernel, through the command line.
package privileged

import (
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runc/libcontainer/capabilities"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

// newJob makes a bundle as an engine does for --privileged.
func newJob(t *testing.T, image fixture.Image, args ...string) *fixture.Bundle {
	t.Helper()
	b := fixture.New(t, image, args...)
	b.Grant(capabilities.KnownCapabilities()...)
	linux, process := b.Spec.Linux, b.Spec.Process
	process.NoNewPrivileges, process.Rlimits, linux.MaskedPaths, linux.ReadonlyPaths = false, nil, nil, nil
	linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}
	for i, mount := range b.Spec.Mounts {
		b.Spec.Mounts[i].Options = slices.DeleteFunc(mount.Options, func(option string) bool { return option == "ro" })
	}
	return b
}

// expectOutput runs a script in the container, which ends at the first command that fails.
func expectOutput(t *testing.T, b *fixture.Bundle, script, want string) {
	t.Helper()
	if got := b.In(t).Exec("set -e; " + script); got.Status != 0 || strings.TrimSpace(got.Stdout) != want {
		t.Errorf("%s\ngot %v\nwant %q", script, got, want)
	}
}
