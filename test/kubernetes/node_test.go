package kubernetes

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

const (
	// nodeAddress is one that a daemon.Host has.
	nodeAddress     = "192.0.2.1"
	registryAddress = "127.0.0.1:5000"
	pauseImage      = "images.test/pause:1"
	probeImage      = "images.test/probe:1"
)

// release is a line of containerd, and what its configuration calls things.
type release struct {
	name, folder  string
	header        string
	runtimePlugin string
}

var (
	containerd2 = release{"2", "sid", `version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "` + pauseImage + `"
registry.config_path = "/etc/containerd/hosts"
use_local_image_pull = true
[plugins."io.containerd.cri.v1.runtime"]
`, "io.containerd.cri.v1.runtime"}

	containerd17 = release{"1.7", "trixie", `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + pauseImage + `"
registry.config_path = "/etc/containerd/hosts"
`, "io.containerd.grpc.v1.cri"}
)

// The runtimes' tables are those that `csbx-runtime install` writes.
const containerdConfig = `restrict_oom_score_adj = true
cni.bin_dir = "CNI"

[plugins."PLUGIN".containerd]
default_runtime_name = "DEFAULT"

[plugins."PLUGIN".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."PLUGIN".containerd.runtimes.csbx]
runtime_type = "io.containerd.csbx.v2"
pod_annotations = ["io.csbx.*"]
container_annotations = ["io.csbx.*"]
privileged_without_host_devices = true

[plugins."PLUGIN".containerd.runtimes.csbx-c-build]
runtime_type = "io.containerd.csbx-c-build.v2"
pod_annotations = ["io.csbx.*"]
container_annotations = ["io.csbx.*"]
privileged_without_host_devices = true

[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
`

const networkConfig = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}},
	{"type": "portmap", "capabilities": {"portMappings": true}}
]}`

// node is what a kubelet would talk to: containerd with CRI, CNI and a registry.
type node struct{ *daemon.Host }

func newNode(t *testing.T, r release, defaultRuntime string) node {
	t.Helper()
	n := node{daemon.NewHost(t, r.folder, "cri-tools")}
	n.Env = append(n.Env, "CSBX_CONFIG=/etc/csbx/config.toml")
	n.WriteFile(t, "/etc/csbx/config.toml", "max_cpus = 1\ndefault_memory = \"256MiB\"\n")
	n.WriteFile(t, "/etc/cni/net.d/pods.conflist", networkConfig)
	n.WriteFile(t, "/etc/crictl.yaml", fmt.Sprintf("runtime-endpoint: unix://%s\nimage-endpoint: unix://%[1]s\ntimeout: %d\n",
		daemon.ContainerdSocket, int(daemon.Patience().Seconds())))
	// Whatever registry an image names, this one answers.
	n.serve(t, registryAddress, newRegistry(t))
	n.WriteFile(t, "/etc/containerd/hosts/_default/hosts.toml", fmt.Sprintf("server = %q\n[host.%[1]q]\n", "http://"+registryAddress))
	n.WriteFile(t, "/etc/containerd/config.toml", r.header+strings.NewReplacer(
		"PLUGIN", r.runtimePlugin, "DEFAULT", defaultRuntime, "CNI", daemon.Cached(t, "engines/sid/usr/lib/cni"),
	).Replace(containerdConfig))
	n.StartDaemon(t, []string{"sh", "-c", "test -S " + daemon.ContainerdSocket + " && crictl pods"}, "containerd")
	return n
}

// serve runs a web server in the node's network namespace, until the test ends.
func (n node) serve(t testing.TB, address string, handler http.Handler) {
	t.Helper()
	namespace, err := os.Open(n.Path("/proc/1/ns/net"))
	fixture.Check(t, err)
	defer namespace.Close()
	var listener net.Listener
	entered := make(chan error)
	go func() {
		runtime.LockOSThread() // For good, so that the thread ends with this goroutine.
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			listener, err = net.Listen("tcp4", address)
		}
		entered <- err
	}()
	fixture.Check(t, <-entered)
	server := &http.Server{Handler: handler}
	ended := make(chan error)
	go func() { ended <- server.Serve(listener) }()
	t.Cleanup(func() {
		fixture.Check(t, server.Close())
		if err := <-ended; !errors.Is(err, http.ErrServerClosed) {
			t.Error(err)
		}
	})
}
