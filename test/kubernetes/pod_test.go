package kubernetes

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	allowedServer = nodeAddress + ":8080"
	otherServer   = nodeAddress + ":8081"
)

func TestCRI(t *testing.T) { testCRI(t, containerd2) }

func TestCRIOnContainerd17(t *testing.T) {
	longForm(t)
	testCRI(t, containerd17)
}

func testCRI(t *testing.T, r release) {
	n := newNode(t, r, "runc")
	n.Must(t, "crictl", "pull", probeImage)
	before := n.holdings(t)
	t.Run("refusals", n.testRefusals)
	t.Run("pod", n.testPod)
	t.Run("hostIPC", n.testHostIPC)
	t.Run("profile", n.testProfile)
	t.Run("nothing is left", func(t *testing.T) {
		// A shim answers its last call, and then exits.
		daemon.Eventually(t, "the shims to exit", func() bool { return n.Run(t, "", "pgrep", "containerd-shim").Status == 1 })
		fixture.Expect(t, "processes, mounts, links, cgroups and state", n.holdings(t), before)
	})
}

// holdings lists all that a pod could leave behind.
func (n node) holdings(t testing.TB) string {
	t.Helper()
	return n.Run(t, "", "sh", "-c", `ps -e -o comm= | sort -u; cut -d' ' -f5 /proc/self/mountinfo | grep -v '^/run/netns$'
		ls /sys/class/net | grep -v cni0; find /sys/fs/cgroup -type d -path '*`+podsCgroup+`/*'
		find /run/containerd/csbx -mindepth 2 -type d; find "$CSBX_DATA_DIR/scratch" -type f`).Stdout
}

func (n node) testRefusals(t *testing.T) {
	for name, namespace := range map[string]string{"hostNetwork": "network", "hostPID": "pid"} {
		_, result := n.tryPod(t, podSpec{handler: "csbx", namespaces: object{namespace: namespaceOfNode}})
		fixture.ExpectRefusal(t, result, name)
	}
	_, result := n.tryPod(t, podSpec{handler: "csbx-c-build", annotations: map[string]string{"io.csbx.profile": "c-debug"}})
	fixture.ExpectRefusal(t, result, "would widen the operator's profile c-build")
}

func (n node) testHostIPC(t *testing.T) {
	n.WriteFile(t, "/dev/shm/of-the-node", "")
	p := n.runPod(t, podSpec{handler: "csbx", namespaces: object{"ipc": namespaceOfNode}})
	defer n.Must(t, "crictl", "rmp", "--force", p.id)
	security := object{"namespace_options": object{"ipc": namespaceOfNode, "pid": namespaceOfContainer}}
	writer := p.start(t, containerSpec{name: "writer", security: security, script: "dd if=/dev/zero of=/dev/shm/of-the-pod bs=1M count=70"})
	fixture.Expect(t, "the writer's end", writer.wait(t), "0 Completed")
	p.start(t, containerSpec{name: "reader", security: security, script: "echo has $(ls /dev/shm)."}).awaitOutput(t, "has of-the-pod.")
	fixture.Expect(t, "the node's files", n.Must(t, "ls", "/dev/shm"), "of-the-node")
}

// identity prints what the containers of a pod share.
const identity = `echo $(cat /proc/sys/kernel/random/boot_id; hostname; for ns in net ipc uts; do readlink /proc/self/ns/$ns; done)`

func (n node) testPod(t *testing.T) {
	for _, address := range []string{allowedServer, otherServer} {
		n.serve(t, address, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "from the node") }))
	}
	p := n.runPod(t, podSpec{handler: "csbx", memoryMiB: 300, annotations: map[string]string{"io.csbx.egress.allow": allowedServer}})
	defer n.Must(t, "crictl", "rmp", "--force", p.id)
	p.hostMemory(t, "of the idle pod that made the snapshot")

	shared, configMap := n.volume(t, "shared"), n.volume(t, "config")
	project(t, configMap, "first")
	terminationLog := filepath.Join(n.Dir, "termination-log")
	fixture.WriteFile(t, terminationLog, "", 0o666)
	emptyDir := mount(shared, "/shared", false)

	setUp := p.start(t, containerSpec{
		name: "init", mounts: []object{emptyDir, mount(terminationLog, "/dev/termination-log", false)},
		script: identity + `; echo prepared >/shared/index.html; echo finished >/dev/termination-log; echo complaint >&2`,
	})
	fixture.Expect(t, "the init container's end", setUp.wait(t), "0 Completed")
	fixture.Expect(t, "its stderr", setUp.output(t, "stderr"), "complaint")
	fixture.Expect(t, "its termination log", fixture.ReadFile(t, terminationLog), "finished\n")
	fixture.Expect(t, "what it left in the volume", fixture.ReadFile(t, filepath.Join(shared, "index.html")), "prepared\n")

	server := p.start(t, containerSpec{
		name: "server", memoryMiB: 200, mounts: []object{emptyDir, mount(configMap, "/config", true)},
		security: object{"namespace_options": object{"pid": namespaceOfPod}},
		script: `cd /shared; touch /servers-own; echo in-memory >/dev/shm/note; cat /config/key
			httpd -p 8000; httpd -p 127.0.0.1:8001; probe hold & until [ -S socket ]; do sleep 0.1; done; echo ready; wait`,
	})
	server.awaitOutput(t, "first\nready")
	clientSpec := containerSpec{
		name: "client", memoryMiB: 32, mounts: []object{emptyDir},
		security: object{
			"run_as_user": object{"value": 1000}, "run_as_group": object{"value": 2000}, "supplemental_groups": []int{3000},
			"readonly_rootfs": true, "no_new_privs": true, "seccomp": object{"profile_type": 0},
			"capabilities": object{"drop_capabilities": []string{"ALL"}},
		},
		script: `until [ -e /shared/eat ]; do sleep 1; done; exec probe eat`,
	}
	client := p.start(t, clientSpec)

	t.Run("one guest", func(t *testing.T) {
		want := setUp.output(t, "stdout")
		if hostBoot := strings.TrimSpace(fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id")); strings.Contains(want, hostBoot) || !strings.Contains(want, " the-pod net:") {
			t.Errorf("the init container saw %q; want a kernel other than %s, and the pod's host name", want, hostBoot)
		}
		const own = `; head -c 5 /proc/1/cmdline | tr '\0' ' ' | cut -d' ' -f1; cat /sys/fs/cgroup/memory.max; grep ^Seccomp: /proc/self/status; ls / | grep -c own || true`
		fixture.Expect(t, "the server", server.exec(t, identity+own), want+"\nsleep\n209715200\nSeccomp:\t0\n1")
		fixture.Expect(t, "the client", client.exec(t, identity+own), want+"\nsh\n33554432\nSeccomp:\t2\n0")
	})
	t.Run("localhost, sockets, locks and shared memory", func(t *testing.T) {
		got := client.exec(t, `wget -qO- http://127.0.0.1:8001; cd /shared; probe try; cat /dev/shm/note`)
		fixture.Expect(t, "the client", got, "prepared\nflock held, lockf held, socket hello\nin-memory")
	})
	t.Run("securityContext", func(t *testing.T) {
		got := client.exec(t, `id -u; id -G; grep -E '^(CapBnd|NoNewPrivs)' /proc/self/status; touch /tmp/file 2>&1 || true`)
		fixture.Expect(t, "the client", got, "1000\n2000 3000\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\ntouch: /tmp/file: Read-only file system")
	})
	t.Run("ConfigMap update", func(t *testing.T) {
		project(t, configMap, "second")
		fixture.Expect(t, "the key", server.exec(t, `cat /config/key; touch /config/key 2>&1 || true`), "second\ntouch: /config/key: Read-only file system")
	})
	t.Run("probes", func(t *testing.T) {
		address := n.inspect(t, "inspectp", p.id, ".status.network.ip")
		fixture.Expect(t, "an HTTP probe", n.Must(t, "busybox", "wget", "-qO-", "http://"+address+":8000"), "prepared")
		fixture.ExpectRefusal(t, n.Run(t, "", "crictl", "exec", "--sync", server.id, "sh", "-c", "exit 3"), "exited with 3")
	})
	t.Run("port-forward", func(t *testing.T) {
		fixture.Expect(t, "a server on the pod's localhost", n.Must(t, "busybox", "wget", "-qO-", "http://"+p.forward(t, 8001)), "prepared")
	})
	t.Run("egress", func(t *testing.T) {
		script := fmt.Sprintf(`wget -qO- http://%s; wget -qO- http://%s 2>/dev/null || echo denied`, allowedServer, otherServer)
		fixture.Expect(t, "the node itself", n.Must(t, "busybox", "wget", "-qO-", "http://"+otherServer), "from the node")
		fixture.Expect(t, "the server", server.exec(t, script), "from the node\ndenied")
		fixture.Expect(t, "the client", client.exec(t, script), "from the node\ndenied")
		_, result := p.tryStart(t, containerSpec{name: "wider", script: "true", annotations: map[string]string{"io.csbx.egress.allow": otherServer}})
		fixture.ExpectRefusal(t, result, "egress rules hold for a whole pod")
	})
	t.Run("stats", func(t *testing.T) {
		const fileSize = 40 << 20
		server.exec(t, fmt.Sprintf("fallocate -l %d /dev/shm/ballast", fileSize))
		if big, small := server.memoryUsage(t), client.memoryUsage(t); big < fileSize || small == 0 || small > 32<<20 {
			t.Errorf("the server uses %d bytes and the client %d; want only the server to be charged for %d", big, small, fileSize)
		}
	})
	t.Run("host device", func(t *testing.T) {
		_, result := p.tryStart(t, containerSpec{name: "device", script: "true", devices: []object{
			{"host_path": "/dev/kmsg", "container_path": "/dev/kmsg", "permissions": "r"},
		}})
		fixture.ExpectRefusal(t, result, "the host device /dev/kmsg")
	})
	t.Run("OOM and restart", func(t *testing.T) {
		fixture.WriteFile(t, filepath.Join(shared, "eat"), "", 0o644)
		fixture.Expect(t, "the client's end", client.wait(t), "137 OOMKilled")
		clientSpec.attempt, clientSpec.script = 1, `wget -qO- http://127.0.0.1:8001; exit 7`
		again := p.start(t, clientSpec)
		fixture.Expect(t, "its next attempt's end", again.wait(t), "7 Error")
		fixture.Expect(t, "what the server told that", again.output(t, "stdout"), "prepared")
		fixture.Expect(t, "the server", server.state(t), "CONTAINER_RUNNING")
	})
}

func (n node) testProfile(t *testing.T) {
	p := n.runPod(t, podSpec{handler: "csbx-c-build", memoryMiB: 300})
	defer n.Must(t, "crictl", "rmp", "--force", p.id)
	// Without a fork, which c-run forbids.
	const script = `read limit </sys/fs/cgroup/pids.max; echo $limit; exec unshare -U true`
	pinned := p.start(t, containerSpec{name: "pinned", memoryMiB: 64, script: script})
	narrowed := p.start(t, containerSpec{name: "narrowed", memoryMiB: 64, script: script, annotations: map[string]string{"io.csbx.profile": "c-run"}})
	for c, want := range map[*container]string{&pinned: "256", &narrowed: "64"} {
		fixture.Expect(t, "the end of a container that makes a forbidden call", c.wait(t), "159 Error")
		fixture.Expect(t, "its pids limit", c.output(t, "stdout"), want)
	}
	_, result := p.tryStart(t, containerSpec{name: "widened", memoryMiB: 64, script: "true", annotations: map[string]string{"io.csbx.profile": "c-debug"}})
	fixture.ExpectRefusal(t, result, "would widen")
}

// project publishes the key of a ConfigMap or a Secret as a kubelet does: in
// a new folder, to which it switches a link.
func project(t testing.TB, dir, value string) {
	t.Helper()
	data, next := filepath.Join(dir, "..data"), filepath.Join(dir, "..data_tmp")
	old, err := os.Readlink(data)
	fixture.WriteFile(t, filepath.Join(dir, ".."+value, "key"), value+"\n", 0o644)
	fixture.Check(t, os.Symlink(".."+value, next))
	fixture.Check(t, os.Rename(next, data))
	if err != nil {
		fixture.Check(t, os.Symlink("..data/key", filepath.Join(dir, "key")))
	} else {
		fixture.Check(t, os.RemoveAll(filepath.Join(dir, old)))
	}
}

// forward forwards a port of the pod until the test ends, and returns the address on the node.
func (p pod) forward(t *testing.T, port int) string {
	t.Helper()
	// The shell's pid is the one that the node knows.
	cmd := p.Command(t.Context(), "sh", "-c", fmt.Sprintf("echo $$; exec crictl port-forward %s :%d", p.id, port))
	stdout, err := cmd.StdoutPipe()
	fixture.Check(t, err)
	cmd.Cancel = nil
	fixture.Check(t, cmd.Start())
	lines := bufio.NewScanner(stdout)
	lines.Scan()
	pid := lines.Text()
	t.Cleanup(func() {
		p.Must(t, "kill", "-KILL", pid)
		_ = cmd.Wait() // It was killed.
	})
	lines.Scan()
	address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(lines.Text())
	if address == "" {
		t.Fatalf("crictl port-forward printed %q", lines.Text())
	}
	return address
}

func (c container) memoryUsage(t testing.TB) int64 {
	t.Helper()
	var reply struct {
		Stats []struct {
			Memory struct {
				UsageBytes struct {
					Value int64 `json:",string"`
				}
			}
		}
	}
	fixture.Check(t, json.Unmarshal([]byte(c.Must(t, "crictl", "stats", "--output", "json", "--id", c.id)), &reply))
	if len(reply.Stats) != 1 {
		t.Fatalf("got the statistics of %d containers, want 1", len(reply.Stats))
	}
	return reply.Stats[0].Memory.UsageBytes.Value
}
