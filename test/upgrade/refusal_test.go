package upgrade

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// expectRefusal requires that a verb failed for want of a feature, and did not run its program.
func expectRefusal(t *testing.T, result fixture.Result, feature string) {
	t.Helper()
	if result.Status == 0 || result.Stdout != "" || !strings.Contains(result.Stderr, "lacks the feature "+feature+"; restart the container") {
		t.Errorf("want a refusal that names %s and says to restart; got %v", feature, result)
	}
}

// refuseMembers tries to add to the release's pod the containers that its agent
// would take, and run without a part of what they ask for.
func refuseMembers(t *testing.T, inPod func(t *testing.T, script string) *fixture.Bundle) {
	for feature, need := range map[string]func(*testing.T, *fixture.Bundle){
		"mounts-below-binds": func(t *testing.T, b *fixture.Bundle) {
			below := b.Volume("/w") + "/below"
			fixture.Check(t, os.Mkdir(below, 0o755))
			fixture.Check(t, unix.Mount("tmpfs", below, "tmpfs", 0, ""))
			t.Cleanup(func() { fixture.Check(t, unix.Unmount(below, unix.MNT_DETACH)) })
		},
		"root-mount-flags": func(t *testing.T, b *fixture.Bundle) {
			fixture.Check(t, unix.Mount("", b.Rootfs, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_NOSUID, ""))
		},
		"binds-of-own-mounts": func(_ *testing.T, b *fixture.Bundle) {
			b.Volume("/w")
			b.Bind(b.Rootfs+"/w", "/again")
		},
	} {
		t.Run(feature, func(t *testing.T) {
			b := inPod(t, "echo ran")
			need(t, b)
			expectRefusal(t, b.Run(), feature)
		})
	}
}

// refuseRuns asks the release's agent for limits and a result, which it would leave out.
func refuseRuns(t *testing.T, b *fixture.Bundle) {
	for _, flag := range []string{"--cpu-time=1s", "--wall-clock=1m", "--memory=32m", "--output=1m", "--report=result.json"} {
		expectRefusal(t, b.Exec("echo ran", flag), "runs")
	}
}
