package systemd

import (
	"os"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	pauseImage = "images.test/pause:1"

	nodeConfig = `version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "` + pauseImage + `"
[plugins."io.containerd.cri.v1.runtime"]
cni.bin_dir = "/usr/lib/cni"
# The kubelet takes its cgroup driver from here.
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
`
	networkConfig = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}
]}`
	kubeconfig = `{"apiVersion": "v1", "kind": "Config", "current-context": "test",
	"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
	"users": [{"name": "test", "user": {"token": "test"}}],
	"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}`
	kubeletConfig = `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
	"cgroupDriver": "systemd", "runtimeRequestTimeout": "20m",
	"authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}}`

	// probed is a pod that is ready once the kubelet has reached it in both ways.
	probed = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": {
	"runtimeClassName": "csbx", "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 1,
	"containers": [{"name": "web", "image": "` + busybox + `", "imagePullPolicy": "Never",
		"command": ["httpd", "-f", "-h", "/etc"], "resources": {"limits": {"memory": "128Mi"}},
		"startupProbe": {"exec": {"command": ["true"]}, "timeoutSeconds": 600},
		"readinessProbe": {"httpGet": {"port": 80, "path": "/hosts"}, "timeoutSeconds": 600}}]}}`
)

// startCluster starts a control plane, and a kubelet on the host's containerd.
func (h host) startCluster(t *testing.T) {
	t.Helper()
	h.WriteFile(t, h.Dir+"/.kube/config", kubeconfig)
	h.WriteFile(t, h.Dir+"/kubelet.json", kubeletConfig)
	h.WriteFile(t, h.Dir+"/tokens", "test,test,test,system:masters\n")
	h.Must(t, "openssl", "genrsa", "-out", "accounts.key", "2048")
	start := func(probe, command string) { h.StartDaemon(t, []string{"sh", "-c", probe}, strings.Fields(command)...) }
	const client = " --kubeconfig .kube/config --leader-elect=false --secure-port 0"
	start("etcdctl endpoint health", "etcd")
	// No controller runs that would take a new node's taint away.
	start("sleep 5; kubectl get --raw /readyz", `kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 --watch-cache=false
		--token-auth-file tokens --service-cluster-ip-range 10.96.0.0/24 --disable-admission-plugins TaintNodesByCondition
		--service-account-issuer test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key`)
	start("sleep 5; kubectl get serviceaccount default", "kube-controller-manager --controllers job,serviceaccount"+client)
	start("true", "kube-scheduler"+client)
	start("sleep 5; kubectl get node host", "kubelet --kubeconfig .kube/config --config kubelet.json --node-ip 192.0.2.1")
}

func (h host) apply(t *testing.T, manifest string) {
	t.Helper()
	if result := h.Run(t, manifest, "kubectl", "apply", "--filename", "-"); result.Status != 0 {
		t.Fatalf("kubectl apply: %s", result.Stderr)
	}
}

func TestKubelet(t *testing.T) {
	programs := os.Getenv("CSBX_TEST_KUBERNETES")
	if programs == "" {
		t.Skip("set CSBX_TEST_KUBERNETES to a folder with etcd, etcdctl, kubectl, the kubelet and the control plane")
	}
	h := newHost(t)
	h.Must(t, "sh", "-c", `ln -st /run/bin "$0"/etcd* "$0"/kube*`, programs)
	h.WriteFile(t, "/etc/containerd/config.toml", nodeConfig)
	h.WriteFile(t, "/etc/cni/net.d/pods.conflist", networkConfig)
	h.install(t, "systemctl restart containerd")
	for _, image := range []daemon.Image{
		{Name: pauseImage, Root: "busybox", Cmd: []string{"sleep", "1d"}},
		{Name: busybox, Root: "busybox"},
		{Name: "docker.io/library/gcc:14", Root: "gcc-bookworm", Exclude: []string{"usr/share", "cc1plus", "lto1", "*lto-dump*", "*san.*"}},
	} {
		h.Must(t, "ctr", "--namespace", "k8s.io", "images", "import", image.Save(t))
	}
	h.startCluster(t)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(h.Run(t, "", "kubectl", "get", "events").Stdout)
		}
	})

	for _, manifest := range fixture.CodeBlocks(t, "../../docs/guides/kubernetes.md", "yaml") {
		h.apply(t, manifest)
	}
	h.Must(t, "kubectl", "wait", "job/hello", "--for", "jsonpath={.status.conditions[0].type}", "--timeout", "15m")
	fixture.Expect(t, "the Job's log", h.Must(t, "kubectl", "logs", "job/hello"), "hello from a microVM")
	fixture.Expect(t, "pods that succeeded", h.Must(t, "kubectl", "get", "job/hello", "--output", "jsonpath={.status.succeeded}"), "1")
	h.awaitNoVM(t)

	h.apply(t, probed)
	h.Must(t, "kubectl", "wait", "pod/web", "--for", "condition=Ready", "--timeout", "15m")
	h.wantSandboxIn(t, h.Must(t, "sh", "-c", `basename "$(cat /proc/$(pgrep firecracker)/cgroup)"`))
	fixture.Expect(t, "the kernel is the host's", h.Must(t, "kubectl", "exec", "web", "--", "cat", bootID) == h.Must(t, "cat", bootID), false)
	h.Must(t, "kubectl", "delete", "pod/web")
	h.awaitNoVM(t)
}
