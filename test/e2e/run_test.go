package e2e

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestRunGivesStdioAndStatusFromAnotherKernel(t *testing.T) {
	b := fixture.Shell(t, `cat; echo err >&2; cat /proc/sys/kernel/random/boot_id >/boot_id; exit 3`)
	b.Stdin = strings.NewReader("in\n")
	expect(t, b.Run(), fixture.Result{Stdout: "in\n", Stderr: "err\n", Status: 3})
	if guest := fixture.ReadFile(t, b.Rootfs+"/boot_id"); guest == "" || guest == fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id") {
		t.Errorf("the workload saw the boot id %q, which is not that of a kernel of its own", guest)
	}
	if listed := b.Must("list", "--quiet"); listed != "" {
		t.Errorf("run left the containers %q", listed)
	}
}
