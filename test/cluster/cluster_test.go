// Package cluster installs csbx from deploy/ in a real Kubernetes of one node.
package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

const (
	nodeName     = "node1"
	busyboxImage = "images.test/busybox:1"
	stockConfig  = "/etc/containerd/config.toml"
	k3sSocket    = "/run/k3s/containerd/containerd.sock"

	networkConfig = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}`
	kubeconfig = `{"apiVersion": "v1", "kind": "Config", "current-context": "test",
	"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
	"users": [{"name": "test", "user": {"token": "test"}}],
	"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}`
	kubeletConfig = `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
	"containerRuntimeEndpoint": "unix://%s", "runtimeRequestTimeout": "20m", "cgroupDriver": %q,
	"protectKernelDefaults": true, "oomScoreAdj": 0, "failSwapOn": false, "volumePluginDir": "/var/lib/volume-plugins",
	"evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100, "localStorageCapacityIsolation": false,
	"clusterDNS": ["10.96.0.10"], "clusterDomain": "cluster.local",
	"authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}}`
)

// layout is how a node has its containerd.
type layout struct {
	// engines names the directory of the cache that has the program.
	engines string
	k3s     bool
	// config is containerd's file, or k3s's built-in template. It may be empty.
	config string
}

// config returns a file as kubeadm's manual or k3s has it, with runc's cgroup driver.
func config(version int) string {
	plugin := map[int]string{2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}[version]
	return fmt.Sprintf(`version = %d
[plugins.%q.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = %t
`, version, plugin, fixture.InLab())
}

// cluster is a host that is both the control plane and the node.
type cluster struct {
	*daemon.Host
	socket, unit string
	// patience is kubectl's flag.
	patience string
}

func newCluster(t *testing.T, l layout) cluster {
	t.Helper()
	c := cluster{
		Host:   daemon.NewHost(t, l.engines, "kubernetes", "registry"),
		socket: daemon.ContainerdSocket, unit: "containerd.service", patience: "--timeout=" + (daemon.Patience() * 9 / 10).String(),
	}
	before := kernelSettings(t)
	t.Cleanup(func() {
		// The last ones appear only when their module is loaded.
		if after := kernelSettings(t); !strings.HasPrefix(after, before) {
			t.Errorf("the machine's kernel settings were\n%sand are\n%s", before, after)
		}
	})
	c.Must(t, "sh", "-ec", `
		for dir in /opt /var/log; do mkdir -p .host$dir; mount --bind .host$dir $dir; done
		mount -t tmpfs none /usr/local/sbin
		cp "$0"/confined "$0"/k3s "$0"/runc /run/bin
		mkdir -p /opt/cni /var/lib/cni-lib; ln -s "$1" /opt/cni/bin; ln -s "$1" /var/lib/cni-lib/cni
		mount -t overlay -o lowerdir=/var/lib/cni-lib:/usr/lib lib /usr/lib
		ip route add 10.96.0.0/24 dev lo`, testdata(t, ""), daemon.Cached(t, "engines/sid/usr/lib/cni"))
	c.WriteFile(t, "/etc/cni/net.d/pods.conflist", networkConfig)
	c.startContainerd(t, l)
	if l.k3s {
		c.socket = k3sSocket
	}
	pause := regexp.MustCompile(`[\w./]+/pause:[\d.]+`).FindString(c.Must(t, "containerd", "config", "default"))
	daemon.Eventually(t, "containerd to answer", func() bool {
		return c.Run(t, "", "ctr", "--address", c.socket, "--connect-timeout", "1s", "version").Status == 0
	})
	c.load(t, daemon.Image{Name: pause, Root: "busybox", Cmd: []string{"sleep", "1d"}}.Save(t))
	c.load(t, daemon.Image{Name: busyboxImage, Root: "busybox"}.Save(t))
	c.startKubernetes(t)
	return c
}

// kernelSettings returns those that the kubelet and kube-proxy would change.
func kernelSettings(t *testing.T) string {
	return fixture.ShellIn(t, "/proc/sys", `grep -s . vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
		kernel/keys/root_max* net/netfilter/nf_conntrack_max /sys/module/nf_conntrack/parameters/hashsize || true`)
}

func testdata(t *testing.T, name string) string { return inCheckout(t, "test/cluster/testdata/"+name) }

func inCheckout(t *testing.T, name string) string {
	path, err := filepath.Abs("../../" + name)
	fixture.Check(t, err)
	return path
}

// startContainerd starts it as a service. Unlike the tests' other daemons, it gets no CSBX_ variables.
func (c *cluster) startContainerd(t *testing.T, l layout) {
	t.Helper()
	command, file, kind := "containerd", stockConfig, "notify"
	if l.k3s {
		command, file, kind, c.unit = "k3s", "/etc/k3s-base.toml", "simple", "k3s-agent.service"
	}
	if l.config != "" {
		c.WriteFile(t, file, l.config)
	}
	fixture.WriteFile(t, c.Path("/run/service/start"), "#!/bin/sh\nexec env -i NOTIFY_SOCKET=$NOTIFY_SOCKET PATH="+c.Must(t, "printenv", "PATH")+" "+command+"\n", 0o755)
	if !fixture.InLab() {
		c.Must(t, "cp", testdata(t, "systemctl"), "/usr/local/sbin")
		c.StartDaemon(t, []string{"test", "-s", "/run/service/pid"}, "env", "/usr/local/sbin/systemctl", "supervise", c.unit)
		return
	}
	c.StartSystemd(t)
	c.WriteFile(t, "/etc/systemd/system/"+c.unit, "[Service]\nExecStart=/run/service/start\nDelegate=yes\nKillMode=process\nType="+kind+"\n")
	c.Must(t, "systemctl", "start", c.unit)
}

func (c cluster) startKubernetes(t *testing.T) {
	t.Helper()
	driver := "cgroupfs"
	if fixture.InLab() {
		driver = "systemd"
	}
	c.WriteFile(t, c.Dir+"/.kube/config", kubeconfig)
	c.WriteFile(t, c.Dir+"/kubelet.json", fmt.Sprintf(kubeletConfig, c.socket, driver))
	c.WriteFile(t, c.Dir+"/tokens", "test,test,test,system:masters\n")
	c.Must(t, "openssl", "genrsa", "-out", "accounts.key", "2048")
	start := func(probe, command string) {
		args := strings.Fields(command)
		if args[0] == "confined" { // A daemon's log is named after its program.
			fixture.WriteFile(t, c.Path("/run/bin/confined-"+args[1]), "#!/bin/sh\nexec confined \"$@\"\n", 0o755)
			args[0] += "-" + args[1]
		}
		c.StartDaemon(t, []string{"sh", "-c", probe + " || { sleep 2; false; }"}, args...)
	}
	const client = " --kubeconfig .kube/config --leader-elect=false --secure-port 0"
	start("etcdctl endpoint health", "etcd")
	start("kubectl get --raw /readyz", `kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 --watch-cache=false
		--cert-dir certs --token-auth-file tokens --authorization-mode RBAC --allow-privileged --service-cluster-ip-range 10.96.0.0/24
		--kubelet-preferred-address-types InternalIP
		--service-account-issuer test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key`)
	start("kubectl get serviceaccount default", `kube-controller-manager --root-ca-file certs/apiserver.crt --flex-volume-plugin-dir /var/lib/volume-plugins
		--node-monitor-grace-period 1h
		--controllers job,daemonset,serviceaccount,root-ca-cert-publisher,endpointslice,nodelifecycle,garbagecollector`+client)
	start("true", "kube-scheduler"+client)
	start("kubectl get node "+nodeName, "confined kubelet --kubeconfig .kube/config --config kubelet.json --node-ip 192.0.2.1 --hostname-override "+nodeName)
	start("nft list table ip kube-proxy", `confined kube-proxy --kubeconfig .kube/config --proxy-mode nftables --oom-score-adj 0 --hostname-override `+nodeName+`
		--conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0`)
	c.await(t, "node/"+nodeName, "condition=Ready")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.Run(t, "", "sh", "-c", `kubectl get pods,events --all-namespaces | cut -c-400 | tail -n 40
				for name in install remove; do kubectl -n kube-system logs daemonset/csbx-$name; done`).Stdout)
		}
	})
}

func (c cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return c.Must(t, append([]string{"kubectl"}, args...)...)
}

func (c cluster) await(t *testing.T, object, condition string, flags ...string) {
	t.Helper()
	c.kubectl(t, append([]string{"wait", object, "--for", condition, c.patience}, flags...)...)
}

func (c cluster) load(t *testing.T, archive string) {
	t.Helper()
	c.Must(t, "ctr", "--address", c.socket, "--namespace", "k8s.io", "images", "import", archive)
}

// configure replaces the ConfigMap. Firecracker is never downloaded from beyond the node.
func (c cluster) configure(t *testing.T, settings string, more ...string) {
	t.Helper()
	c.kubectl(t, "-n", "kube-system", "delete", "configmap", "csbx", "--ignore-not-found")
	args := []string{"-n", "kube-system", "create", "configmap", "csbx"}
	for _, entry := range append(more, "config.toml="+settings, "firecracker-url=http://127.0.0.1:8000/firecracker.tgz") {
		args = append(args, "--from-literal", entry)
	}
	c.kubectl(t, args...)
}

// workingSettings are those with which this machine runs VMs.
func workingSettings() string {
	settings := fmt.Sprintf("vmm = %q\nmax_cpus = 1\nmax_memory = \"512MiB\"\n", os.Getenv("CSBX_VMM"))
	if fixture.InLab() {
		settings += fmt.Sprintf("kernel_args = %q\nboot_timeout = %q\n", os.Getenv("CSBX_KERNEL_ARGS"), os.Getenv("CSBX_BOOT_TIMEOUT"))
	}
	return settings
}

// deploy makes an image as `make image` does, loads it, and applies its manifests.
func (c cluster) deploy(t *testing.T, tag, firecrackerDir string) {
	t.Helper()
	c.Must(t, inCheckout(t, "test/packaging/image"), "dist", "images.test/csbx:"+tag, firecrackerDir)
	c.load(t, "dist/csbx-image.tar")
	c.kubectl(t, "apply", "--filename", "dist/deploy/")
}

func (c cluster) want(t *testing.T, installed bool) {
	t.Helper()
	c.kubectl(t, "label", "--overwrite", "node", nodeName, fmt.Sprint("io.csbx.install=", installed))
}

const statePath = `jsonpath={.metadata.labels.io\.csbx\.state}`

func (c cluster) state(t *testing.T) string {
	t.Helper()
	return c.kubectl(t, "get", "node", nodeName, "--output", statePath)
}

func (c cluster) awaitState(t *testing.T, state string) {
	t.Helper()
	c.await(t, "node/"+nodeName, statePath+"="+state)
}

// awaitLog waits until the pod of the DaemonSet csbx-install or csbx-remove has said something.
func (c cluster) awaitLog(t *testing.T, name, text string) (log string) {
	t.Helper()
	daemon.Eventually(t, fmt.Sprintf("csbx-%s to say %q", name, text), func() bool {
		// The kubelet starts one that has failed again.
		log = c.Run(t, "", "sh", "-c", `sleep 2; for run in --previous ""; do kubectl -n kube-system logs $run daemonset/csbx-$0; done`, name).Stdout
		return strings.Contains(log, text)
	})
	t.Log(log)
	return log
}

// reinstall replaces the installer's pod, and waits until the new one has said something.
func (c cluster) reinstall(t *testing.T, text string) string {
	t.Helper()
	c.kubectl(t, "-n", "kube-system", "delete", "pod", "--selector", "app.kubernetes.io/name=csbx-install")
	return c.awaitLog(t, "install", text)
}

func (c cluster) containerdPID(t *testing.T) string {
	t.Helper()
	return c.Must(t, "pgrep", "--exact", "containerd")
}

// files describes what the installer may touch, but for the pods' reports.
func (c cluster) files(t *testing.T) string {
	t.Helper()
	return c.Must(t, "sh", "-c", `find /etc/c* /opt /usr/local/bin /var/lib/rancher/k3s/agent/etc /var/lib/csbx/* -name reports -prune -o \
		-printf '%p %M %u %l\n' -type f -exec md5sum {} \; 2>/dev/null | sort`)
}

func (c cluster) wantFiles(t *testing.T, before string) {
	t.Helper()
	c.WriteFile(t, c.Dir+"/files", before)
	if diff := c.Run(t, c.files(t), "diff", "files", "-"); diff.Status != 0 {
		t.Errorf("the node's files are not as they were:\n%s", diff.Stdout)
	}
}

// runPod runs a pod to its end, and sees that it has a kernel of its own.
func (c cluster) runPod(t *testing.T, name string) {
	t.Helper()
	const bootID = "/proc/sys/kernel/random/boot_id"
	c.kubectl(t, "run", name, "--image", busyboxImage, "--restart", "Never", "--override-type", "strategic", "--overrides",
		`{"spec": {"runtimeClassName": "csbx", "containers": [{"name": "`+name+`", "resources": {"limits": {"memory": "128Mi"}}}]}}`, "--", "cat", bootID)
	c.await(t, "pod/"+name, "jsonpath={.status.phase}=Succeeded")
	if got, node := c.kubectl(t, "logs", name), c.Must(t, "cat", bootID); got == node || len(got) != len(node) {
		t.Errorf("the pod's boot id is %q, and the node's is %q", got, node)
	}
}

func (c cluster) awaitNoVM(t *testing.T) {
	t.Helper()
	daemon.Eventually(t, "every VMM to end", func() bool { return c.Run(t, "", "pgrep", "firecracker|qemu-system").Status == 1 })
}
