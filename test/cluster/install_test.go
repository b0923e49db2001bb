package cluster

import (
	"os"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func firecrackerDir() string { return os.Getenv("CSBX_FIRECRACKER_DIR") }

// TestLayouts installs, runs a pod and removes, on each kind of node.
func TestLayouts(t *testing.T) {
	for name, l := range map[string]layout{
		"containerd-2-version-3":   {engines: "sid", config: config(3)},
		"containerd-2-version-2":   {engines: "sid", config: strings.TrimSpace(config(2))},
		"containerd-2-no-file":     {engines: "sid"},
		"containerd-1.7-version-2": {engines: "trixie", config: config(2)},
		"containerd-1.7-no-file":   {engines: "trixie"},
		"k3s-containerd-2":         {engines: "sid", config: config(3), k3s: true},
		"k3s-containerd-1.7":       {engines: "trixie", config: config(2), k3s: true},
	} {
		t.Run(name, func(t *testing.T) {
			if l.config == "" && fixture.InLab() {
				t.Skip("with no file runc uses cgroupfs, and the lab host's kubelet uses systemd")
			}
			c := newCluster(t, l)
			before := c.files(t)
			c.configure(t, workingSettings()+"warm_start = false\n")
			c.deploy(t, "1", firecrackerDir())
			c.want(t, true)
			c.awaitState(t, "ready")
			c.awaitLog(t, "install", "restarting "+c.unit)
			c.runPod(t, "first")
			c.want(t, false)
			c.awaitState(t, "removed")
			c.wantFiles(t, before)
			c.kubectl(t, "delete", "pod", "first", c.patience)
			daemon.Eventually(t, "containerd to remove a pod whose handler is gone", func() bool {
				return !strings.Contains(c.Must(t, "sh", "-c", `sleep 2; ctr --address $0 --namespace k8s.io containers list`, c.socket), "io.containerd.csbx")
			})
		})
	}
}

// TestFailures sees that a node which cannot take csbx is not marked, and keeps its containerd.
func TestFailures(t *testing.T) {
	c := newCluster(t, layout{engines: "trixie", config: config(2)})
	before, pid := c.files(t), c.containerdPID(t)
	wantUnharmed := func(t *testing.T, text string) {
		t.Helper()
		fixture.Expect(t, "the node's state", c.state(t), "failed")
		fixture.Expect(t, "containerd's file", fixture.ReadFile(t, c.Path(stockConfig)), text)
		fixture.Expect(t, "containerd's pid", c.containerdPID(t), pid)
	}
	restart := func(t *testing.T) {
		t.Helper()
		c.Must(t, "env", "PATH=/usr/local/sbin:/usr/bin:/bin", "systemctl", "restart", c.unit)
		daemon.Eventually(t, "containerd to answer", func() bool { return c.Run(t, "", "ctr", "--connect-timeout", "1s", "version").Status == 0 })
		pid = c.containerdPID(t)
	}
	step := func(name string, run func(t *testing.T)) {
		if !t.Run(name, run) {
			t.FailNow()
		}
	}

	step("a downloaded Firecracker that does not work", func(t *testing.T) {
		hash := c.Must(t, "sh", "-ec", `mkdir mirror; cd mirror
			for name in firecracker jailer; do cp /bin/false $name-v1.99.0-x86_64; done
			tar -czf firecracker.tgz *-x86_64; sha256sum firecracker.tgz`)
		c.StartDaemon(t, []string{"busybox", "nc", "127.0.0.1", "8000"}, "busybox", "httpd", "-f", "-p", "127.0.0.1:8000", "-h", "mirror")
		c.configure(t, "", "firecracker-version=1.99.0", "firecracker-sha256="+hash)
		c.deploy(t, "1", "")
		c.want(t, true)
		if log := c.awaitLog(t, "install", "check has failed"); !strings.Contains(log, "installed v1.99.0 in /opt/csbx/builds/") {
			t.Error("Firecracker was not downloaded")
		}
		wantUnharmed(t, config(2))
		c.kubectl(t, "run", "early", "--image", busyboxImage, "--overrides", `{"spec": {"runtimeClassName": "csbx"}}`)
		c.await(t, "pod/early", "jsonpath={.status.conditions[0].reason}=Unschedulable")
		c.kubectl(t, "delete", "pod", "early")
	})
	step("an import that overrides the handlers", func(t *testing.T) {
		text := "imports = ['/run/imported.toml']\n" + config(2)
		c.WriteFile(t, "/run/imported.toml", config(2))
		c.WriteFile(t, stockConfig, text)
		restart(t)
		c.configure(t, workingSettings()+"warm_start = false\n")
		c.deploy(t, "2", firecrackerDir())
		c.awaitLog(t, "install", "overrides the change")
		wantUnharmed(t, text)
	})
	step("a containerd that does not come back", func(t *testing.T) {
		c.WriteFile(t, stockConfig, config(2))
		// It reads the file well, and fails only once it runs.
		c.Must(t, "sh", "-ec", `cp /run/service/start start
			sed -i '1a ! grep -q csbx `+stockConfig+` || export FAULT="--config /run/broken.toml"' /run/service/start
			sed -i '$s/$/ $FAULT/' /run/service/start`)
		c.WriteFile(t, "/run/broken.toml", config(2)+"[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'none'\n")
		restart(t)
		c.reinstall(t, "it runs with its old configuration again")
		pid = c.containerdPID(t)
		c.awaitLog(t, "install", "remove /opt/csbx/rejected to try again")
		wantUnharmed(t, config(2))
	})
	step("a file that containerd has not loaded", func(t *testing.T) {
		c.Must(t, "sh", "-ec", "cp start /run/service/start; touch "+stockConfig+"; rm /opt/csbx/rejected")
		c.reinstall(t, "restart containerd")
		fixture.Expect(t, "containerd's pid", c.containerdPID(t), pid)
		fixture.Expect(t, "the node's state", c.state(t), "failed")
		restart(t)
		c.awaitState(t, "ready")
	})
	step("a node that no longer passes check", func(t *testing.T) {
		c.Must(t, "sh", "-c", "rm /opt/csbx/current/lib/csbx/initramfs.cpio")
		c.reinstall(t, nodeName+" is failed")
		fixture.Expect(t, "the node's state", c.state(t), "failed")
	})
	c.want(t, false)
	c.awaitState(t, "removed")
	c.wantFiles(t, before)
}
