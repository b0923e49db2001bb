package upgrade

import (
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// TestTheReleasesShim leaves the release's shim running, so that it calls today's runtime.
func TestTheReleasesShim(t *testing.T) {
	csbx := installRelease(t)
	host := daemon.NewHost(t, "sid")
	path := slices.IndexFunc(host.Env, func(variable string) bool { return strings.HasPrefix(variable, "PATH=") })
	host.Env[path] = strings.Replace(host.Env[path], "=", "="+string(csbx)+":", 1)
	host.StartContainerd(t, "")
	host.Must(t, "cp", "-a", daemon.Cached(t, "roots/busybox"), "rootfs")
	host.Must(t, "ctr", "run", "--detach", "--null-io", "--runtime", "io.containerd.csbx.v2", "--memory-limit", "100663296",
		"--env", "PATH=/bin", "--rootfs", host.Dir+"/rootfs", "job", "sh", "-c", service)
	status := func() string {
		fields := strings.Fields(host.Must(t, "ctr", "task", "list"))
		return fields[len(fields)-1]
	}

	csbx.upgrade(t)

	fixture.Expect(t, "an exec", host.Run(t, "", "ctr", "task", "exec", "--exec-id", "1", "job", "sh", "-c", "until cat /tmp/mark 2>/dev/null; do sleep 0.2; done; exit 3"),
		fixture.Result{Stdout: "kept\n", Status: 3})
	host.Must(t, "ctr", "task", "pause", "job")
	fixture.Expect(t, "the status", status(), "PAUSED")
	host.Must(t, "ctr", "task", "resume", "job")
	fixture.Expect(t, "the status", status(), "RUNNING")
	if metrics := host.Must(t, "ctr", "task", "metrics", "--format", "json", "job"); !strings.Contains(metrics, "100663296") {
		t.Errorf("the metrics lack the memory limit: %s", metrics)
	}
	host.Must(t, "ctr", "task", "kill", "job")
	daemon.Eventually(t, "the task to stop", func() bool { return status() == "STOPPED" })
	// The shim tells this error from others by the runtime's words.
	if again := host.Run(t, "", "ctr", "task", "kill", "job"); !strings.Contains(again.Stderr, "not found") {
		t.Errorf("a signal to a stopped task gives %+v, want containerd's \"not found\"", again)
	}
	if result := host.Run(t, "", "ctr", "task", "delete", "job"); !strings.Contains(result.Stderr, "exit code 7") {
		t.Errorf("delete gives %+v, want the exit code 7", result)
	}
	host.Must(t, "ctr", "container", "delete", "job")
	fixture.Expect(t, "the report", fixture.Decode[report](t, host.Must(t, "csbx-runtime", "report", "job")), report{ID: "job", Outcome: "exited", ExitStatus: 7})
}
