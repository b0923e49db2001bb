package systemd

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestCommandLine(t *testing.T) {
	h := newHost(t)
	h.Must(t, "sh", "-ec", `cp -a "$0" rootfs; csbx-runtime spec; sed -i 's/"terminal": true/"terminal": false/; s/"sh"/"sleep", "1d"/' config.json`,
		daemon.Cached(t, "roots/busybox"))
	h.Must(t, "sh", "-c", "csbx-runtime --systemd-cgroup run --detach job </dev/null >log 2>&1 || { cat log; exit 1; }")
	// A bundle that names no cgroup gets the name that runc would give it.
	const unit = "runc-job.scope"
	h.wantSandboxIn(t, unit)

	// The unit may be gone, with its cgroup, before anyone deletes the container.
	h.Must(t, "systemctl", "kill", "--signal", "KILL", unit)
	h.awaitEnd(t, unit)
	fixture.Expect(t, "it has stopped", strings.Contains(h.Must(t, "csbx-runtime", "state", "job"), `"stopped"`), true)
	h.Must(t, "csbx-runtime", "delete", "job")
	fixture.Expect(t, "containers left", h.Must(t, "csbx-runtime", "list", "--quiet"), "")
}
