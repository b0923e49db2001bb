package daemon

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// ContainerdSocket is where containerd listens, in every host.
const ContainerdSocket = "/run/containerd/containerd.sock"

// Daemon is a long-lived process of a host. It ends with the host.
type Daemon struct {
	host   *Host
	args   []string
	probe  []string
	exited chan struct{}
}

// StartDaemon runs a command in the background and waits until probe succeeds.
// If the test fails, the daemon's last complaints are logged.
func (h *Host) StartDaemon(t testing.TB, probe []string, args ...string) *Daemon {
	t.Helper()
	d := &Daemon{host: h, args: args, probe: probe}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s's last complaints:\n%s", args[0], complaints(d.Log(t)))
		}
	})
	d.Start(t)
	return d
}

func complaints(log string) string {
	lines := slices.DeleteFunc(strings.Split(log, "\n"), func(line string) bool { return strings.Contains(line, "level=info") })
	return strings.Join(lines[max(0, len(lines)-10):], "\n")
}

// StartContainerd starts the containerd in the host's PATH. config is added to
// a version 2 configuration; without any, CRI is turned off.
func (h *Host) StartContainerd(t testing.TB, config string) *Daemon {
	t.Helper()
	if config == "" {
		config = `disabled_plugins = ["io.containerd.grpc.v1.cri"]`
	}
	h.WriteFile(t, "/etc/containerd/config.toml", "version = 2\n"+config+`
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
`)
	return h.StartDaemon(t, []string{"ctr", "--connect-timeout", "1s", "version"}, "containerd")
}

// StartDocker starts the dockerd in the host's PATH, on a containerd that is
// already running. config is the text of daemon.json.
func (h *Host) StartDocker(t testing.TB, config string) *Daemon {
	t.Helper()
	h.WriteFile(t, "/etc/docker/daemon.json", config)
	// Debian's package makes this link when it is installed.
	h.Must(t, "sh", "-c", `ln -sf "$(command -v tini-static)" /run/bin/docker-init`)
	return h.StartDaemon(t, []string{"docker", "version"}, "dockerd", "--containerd", ContainerdSocket)
}

func (d *Daemon) file(extension string) string {
	return filepath.Join(d.host.Dir, d.args[0]+extension)
}

// Start starts the daemon, also after Stop.
func (d *Daemon) Start(t testing.TB) {
	t.Helper()
	const script = `echo $$ >"$1"; exec >>"$2" 2>&1; shift 2; exec "$@"`
	cmd := d.host.Command(context.Background(), append([]string{"sh", "-c", script, "sh", d.file(".pid"), d.file(".log")}, d.args...)...)
	fixture.Check(t, cmd.Start())
	exited := make(chan struct{})
	d.exited = exited
	go func() {
		_ = cmd.Wait() // A daemon only ends by being killed, or by a fault that its log shows.
		close(exited)
	}()
	Eventually(t, d.args[0]+" to answer", func() bool {
		select {
		case <-exited:
			t.Fatalf("%s exited:\n%s", d.args[0], d.Log(t))
		default:
		}
		return d.host.Run(t, "", d.probe...).Status == 0
	})
}

// Stop kills the daemon, as a crash would, and leaves its children alone.
func (d *Daemon) Stop(t testing.TB) {
	t.Helper()
	d.host.Must(t, "kill", "-KILL", strings.TrimSpace(fixture.ReadFile(t, d.file(".pid"))))
	<-d.exited
}

// Log returns all that the daemon has printed.
func (d *Daemon) Log(t testing.TB) string {
	t.Helper()
	return fixture.ReadFile(t, d.file(".log"))
}
