package systemd

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestDocker(t *testing.T) {
	h := newHost(t)
	h.WriteFile(t, "/etc/containerd/config.toml", "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n")
	h.WriteFile(t, "/etc/systemd/system/docker.service.d/csbx.conf", fixture.CodeBlocks(t, "../../docs/reference/engines.md", "ini")[0])
	h.Must(t, "sh", "-c", "systemctl daemon-reload && systemctl start docker")
	fixture.Expect(t, "Docker's cgroup driver", h.Must(t, "docker", "info", "--format", "{{.CgroupDriver}}"), "systemd")
	h.Must(t, "docker", "load", "--input", daemon.Image{Name: busybox, Root: "busybox"}.Save(t))

	h.install(t, "systemctl reload docker")
	daemon.Eventually(t, "Docker to know csbx", func() bool {
		return strings.Contains(h.Must(t, "docker", "info", "--format", "{{.Runtimes}}"), "csbx-c-debug")
	})
	hostBoot := h.Must(t, "cat", bootID)

	t.Run("lifecycle", func(t *testing.T) {
		id := h.Must(t, "docker", "run", "--detach", "--runtime", "csbx", "--memory", "128m", "--cpus", "0.5", busybox, "sleep", "1d")
		unit := "docker-" + id + ".scope"
		limit := h.wantSandboxIn(t, unit)
		fixture.Expect(t, "the limit leaves room for the VM, and no more", limit > 128<<20 && limit < 512<<20, true)

		// A reload sets again what systemd was told, and drops all else.
		h.Must(t, "docker", "update", "--cpus", "0.75", id)
		h.Must(t, "systemctl", "daemon-reload")
		fixture.Expect(t, "the memory limit after a reload", h.wantSandboxIn(t, unit), limit)
		fixture.Expect(t, "the host's CPU quota", h.property(t, unit, "CPUQuotaPerSecUSec"), "1.750000s")
		fixture.Expect(t, "the guest's CPU quota", h.Must(t, "docker", "exec", id, "cat", "/sys/fs/cgroup/cpu.max"), "75000 100000")

		h.Must(t, "sh", "-c", `docker pause $0 && docker unpause $0`, id)
		fixture.Expect(t, "the kernel is the host's", h.Must(t, "docker", "exec", id, "cat", bootID) == hostBoot, false)
		h.Must(t, "docker", "kill", id)
		fixture.Expect(t, "the exit code", h.Must(t, "docker", "wait", id), "137")
		h.awaitEnd(t, unit)
	})
	t.Run("profile", func(t *testing.T) {
		fixture.Expect(t, "the exit code", h.Run(t, "", "docker", "run", "--rm", "--runtime", "csbx-c-build", busybox, "sh", "-c", "exit 7").Status, 7)
	})
	t.Run("build", func(t *testing.T) {
		h.WriteFile(t, h.Dir+"/context/Dockerfile", "FROM "+busybox+"\nRUN cat "+bootID+" >/boot_id\n")
		h.Must(t, "docker", "buildx", "build", "--output", "type=local,dest=built", "context")
		stepBoot := h.Must(t, "cat", "built/boot_id")
		fixture.Expect(t, "the step had a kernel of its own", stepBoot != hostBoot && len(stepBoot) == len(hostBoot), true)
	})
}
