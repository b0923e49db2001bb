package cluster

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// TestPods uses an installed node, and then upgrades and removes csbx under a pod.
func TestPods(t *testing.T) {
	c := newCluster(t, layout{engines: "sid", config: config(3)})
	before := c.files(t)
	c.configure(t, workingSettings())
	c.deploy(t, "1", firecrackerDir())
	c.want(t, true)
	c.awaitState(t, "ready")

	t.Run("account", c.testAccount)
	t.Run("job", c.testJob)
	c.kubectl(t, "apply", "--filename", testdata(t, "web.yaml"))
	c.await(t, "pod/web", "condition=Ready")
	boot := c.kubectl(t, "exec", "web", "--", "cat", "/tmp/boot_id")
	t.Run("service", func(t *testing.T) { c.testService(t, boot) })
	t.Run("probes", c.testProbes)
	wantWeb := func(t *testing.T) {
		t.Helper()
		fixture.Expect(t, "the old pod's page", c.kubectl(t, "exec", "web", "--", "wget", "-qO-", "127.0.0.1:8080/boot_id"), boot)
		fixture.Expect(t, "its restarts", c.kubectl(t, "get", "pod/web", "--output", "jsonpath={..restartCount}"), "0")
	}
	t.Run("upgrade", func(t *testing.T) {
		c.testUpgrade(t)
		wantWeb(t)
	})

	c.want(t, false)
	c.awaitLog(t, "remove", "waiting for the node's csbx pods")
	fixture.Expect(t, "the node's state", c.state(t), "removing")
	wantWeb(t)
	c.kubectl(t, "delete", "pod", "web", c.patience)
	c.awaitState(t, "removed")
	c.awaitNoVM(t)
	c.wantFiles(t, before)
}

// testAccount uses a token like the one that the installer's pod has.
func (c cluster) testAccount(t *testing.T) {
	pod := c.kubectl(t, "-n", "kube-system", "get", "pods", "--selector", "app.kubernetes.io/name=csbx-install", "--output", "jsonpath={.items[0].metadata.name}")
	token := c.kubectl(t, "-n", "kube-system", "create", "token", "csbx", "--bound-object-kind", "Pod", "--bound-object-name", pod)
	c.Must(t, "sh", "-c", `echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other", "labels": {"a": "b"}}}' | kubectl create --filename -`)
	defer c.kubectl(t, "delete", "node", "other")
	// kubectl patch would read the node first.
	patch := func(node, body string) string {
		return c.Must(t, "python3", "-c", `import http.client, ssl, sys
server = http.client.HTTPSConnection("192.0.2.1", 6443, context=ssl.create_default_context(cafile="certs/apiserver.crt"))
server.request("PATCH", "/api/v1/nodes/" + sys.argv[1] + "?dryRun=All", sys.argv[2],
	{"Authorization": "Bearer " + sys.argv[3], "Content-Type": "application/merge-patch+json"})
print(server.getresponse().read().decode())`, node, body, token)
	}
	const state, onlyLabel = `{"metadata": {"labels": {"io.csbx.state": "failed"}}}`, "may change only the label"
	for _, test := range []struct{ node, body, want string }{
		{nodeName, state, `"io.csbx.state":"failed"`},
		{"other", state, "may change only its own node"},
		{nodeName, `{"metadata": {"labels": {"team": "a"}}}`, onlyLabel},
		{nodeName, `{"metadata": {"labels": {"io.csbx.install": null}}}`, onlyLabel},
		{nodeName, `{"metadata": {"annotations": {"team": "a"}}}`, onlyLabel},
		{nodeName, `{"spec": {"unschedulable": true}}`, onlyLabel},
	} {
		if answer := patch(test.node, test.body); !strings.Contains(answer, test.want) {
			t.Errorf("%s on %s: want %q in %.300s", test.body, test.node, test.want, answer)
		}
	}
}

func (c cluster) testJob(t *testing.T) {
	c.kubectl(t, "apply", "--filename", testdata(t, "many.yaml"))
	const completions = 20
	// Each wait has its own deadline.
	for done := 0; done < completions; {
		daemon.Eventually(t, "another pod to succeed", func() bool {
			status := c.Must(t, "sh", "-c", "sleep 3; kubectl get job/many --output 'jsonpath={.status.succeeded}/{.status.failed}'")
			succeeded, failed, _ := strings.Cut(status, "/")
			if failed != "" {
				t.Fatal("a pod has failed")
			}
			last := done
			done, _ = strconv.Atoi(succeeded) // It is empty at first.
			return done > last
		})
	}
	var got, want []int
	for i, line := range strings.Fields(c.kubectl(t, "logs", "--selector", "job-name=many")) {
		index, err := strconv.Atoi(line)
		fixture.Check(t, err)
		got, want = append(got, index), append(want, i)
	}
	if slices.Sort(got); len(got) != completions || !slices.Equal(got, want) {
		t.Errorf("the pods have printed %v", got)
	}
	c.awaitNoVM(t)
	c.kubectl(t, "delete", "job", "many")
}

func (c cluster) testService(t *testing.T, page string) {
	coredns := daemon.Cached(t, "engines/kubernetes/usr/bin/coredns")
	c.load(t, daemon.Image{Name: "images.test/coredns:1", Root: "gcc-bookworm", Exclude: []string{"usr/share", "usr/lib/gcc", "usr/include"}, Programs: []string{coredns}}.Save(t))
	c.kubectl(t, "apply", "--filename", testdata(t, "dns.yaml"))
	c.await(t, "pod/coredns", "condition=Ready", "-n", "kube-system")
	c.kubectl(t, "run", "client", "--image", busyboxImage, "--overrides", `{"spec": {"runtimeClassName": "csbx", "terminationGracePeriodSeconds": 1}}`, "--", "sleep", "1d")
	defer c.kubectl(t, "delete", "pod", "client")
	c.await(t, "pod/client", "condition=Ready")
	address := c.kubectl(t, "get", "service/web", "--output", "jsonpath={.spec.clusterIP}")
	for _, host := range []string{address, "web.default.svc.cluster.local", "web"} {
		fixture.Expect(t, "the page of "+host, c.kubectl(t, "exec", "client", "--", "wget", "-qO-", host+"/boot_id"), page)
	}
}

func (c cluster) testProbes(t *testing.T) {
	c.kubectl(t, "apply", "--filename", testdata(t, "probed.yaml"))
	defer c.kubectl(t, "delete", "pod", "probed")
	c.await(t, "pod/probed", "condition=Ready")
	for pod, want := range map[string]bool{"web": true, "probed": false} {
		address := c.kubectl(t, "get", "pod", pod, "--output", "jsonpath={.status.podIP}")
		result := c.Run(t, "", "kubectl", "exec", "web", "--", "nc", "-w", "5", address, "8080")
		fixture.Expect(t, "a pod can connect to "+pod, result.Status == 0, want)
	}
	c.kubectl(t, "exec", "probed", "--", "rm", "/tmp/ready")
	c.await(t, "pod/probed", "condition=Ready=false")
	c.kubectl(t, "exec", "probed", "--", "rm", "/tmp/alive")
	c.await(t, "pod/probed", "jsonpath={.status.containerStatuses[0].restartCount}=1")
	c.await(t, "pod/probed", "condition=Ready")
}

func (c cluster) testUpgrade(t *testing.T) {
	pid := c.containerdPID(t)
	current := func() string { return c.Must(t, "realpath", "/opt/csbx/current") }
	first := current()

	// An image differs by a byte after the end of its jailer.
	c.Must(t, "sh", "-ec", `mkdir next; for name in firecracker jailer; do
		if [ "$0" ]; then cp "$0/$name" next; else cp /bin/false next/$name; fi; done; echo >>next/jailer`, firecrackerDir())
	c.configure(t, workingSettings()+"kernel = '/missing'\n")
	c.deploy(t, "2", "next")
	c.awaitLog(t, "install", "check has failed")
	fixture.Expect(t, "the build after a failed upgrade", current(), first)
	fixture.Expect(t, "the node's state", c.state(t), "ready")

	c.configure(t, workingSettings())
	c.reinstall(t, "containerd: nothing to change")
	c.kubectl(t, "-n", "kube-system", "rollout", "status", "daemonset/csbx-install", c.patience)
	second := current()
	if second == first {
		t.Fatal("the build is still the first")
	}
	c.runPod(t, "upgraded")

	// The first build is not the current one, but a pod still runs from it.
	c.reinstall(t, nodeName+" is ready")
	fixture.Expect(t, "the build after a restart of the installer", current(), second)
	c.Must(t, "test", "-x", first+"/bin/csbx-runtime")
	fixture.Expect(t, "containerd's pid", c.containerdPID(t), pid)
}
