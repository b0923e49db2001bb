package kubernetes

import (
	"cmp"
	"crypto/rand"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// Values of CRI's NamespaceMode.
const (
	namespaceOfPod       = 0
	namespaceOfContainer = 1
	namespaceOfNode      = 2
)

// podsCgroup is where a kubelet would put the pods.
const podsCgroup = "/kubepods"

type pod struct {
	node
	id, config, logs string
}

type podSpec struct {
	handler     string
	annotations map[string]string
	memoryMiB   int
	namespaces  object
}

func (n node) saveJSON(t testing.TB, value object) string {
	t.Helper()
	path := filepath.Join(n.Dir, rand.Text()+".json")
	fixture.WriteJSON(t, path, value)
	return path
}

func (n node) tryPod(t testing.TB, s podSpec) (pod, fixture.Result) {
	t.Helper()
	uid := strings.ToLower(rand.Text())
	p := pod{node: n, logs: filepath.Join(n.Dir, uid)}
	namespaces := object{"pid": namespaceOfPod}
	maps.Copy(namespaces, s.namespaces)
	config := object{
		"metadata":      object{"name": "pod", "namespace": "default", "uid": uid},
		"log_directory": p.logs, "annotations": s.annotations,
		"linux": object{
			"cgroup_parent":    podsCgroup,
			"resources":        object{"memory_limit_in_bytes": s.memoryMiB << 20},
			"security_context": object{"namespace_options": namespaces},
		},
	}
	if namespaces["network"] != namespaceOfNode {
		config["hostname"] = "the-pod"
	}
	p.config = n.saveJSON(t, config)
	result := n.Run(t, "", "crictl", "runp", "--runtime", s.handler, p.config)
	p.id = strings.TrimSpace(result.Stdout)
	return p, result
}

func (n node) runPod(t testing.TB, s podSpec) pod {
	t.Helper()
	p, result := n.tryPod(t, s)
	if result.Status != 0 {
		t.Fatalf("run the pod: %s", result.Stderr)
	}
	return p
}

// inspect returns a field of what crictl says of a pod (inspectp) or a container (inspect).
func (n node) inspect(t testing.TB, verb, id, field string) string {
	t.Helper()
	return n.Must(t, "crictl", verb, "--output", "go-template", "--template", "{{"+field+"}}", id)
}

type container struct {
	node
	id, log string
}

type containerSpec struct {
	name, image, script string
	attempt, memoryMiB  int
	mounts, devices     []object
	annotations         map[string]string
	security            object
}

func (p pod) tryStart(t testing.TB, s containerSpec) (container, fixture.Result) {
	t.Helper()
	security := object{"namespace_options": object{"pid": namespaceOfContainer}}
	maps.Copy(security, s.security)
	log := rand.Text() + ".log"
	config := p.saveJSON(t, object{
		"metadata": object{"name": s.name, "attempt": s.attempt}, "log_path": log,
		"image": object{"image": cmp.Or(s.image, probeImage)}, "command": []string{"sh", "-c", s.script},
		"mounts": s.mounts, "devices": s.devices, "annotations": s.annotations,
		"linux": object{"resources": object{"memory_limit_in_bytes": s.memoryMiB << 20}, "security_context": security},
	})
	c := container{p.node, p.Must(t, "crictl", "create", "--no-pull", p.id, config, p.config), filepath.Join(p.logs, log)}
	return c, p.Run(t, "", "crictl", "start", c.id)
}

func (p pod) start(t testing.TB, s containerSpec) container {
	t.Helper()
	c, result := p.tryStart(t, s)
	if result.Status != 0 {
		t.Fatalf("start the container %s: %s", s.name, result.Stderr)
	}
	return c
}

// wait returns the exit code and the reason for it, as in "0 Completed".
func (c container) wait(t testing.TB) string {
	t.Helper()
	daemon.Eventually(t, "the container to exit", func() bool { return c.state(t) == "CONTAINER_EXITED" })
	return c.inspect(t, "inspect", c.id, `printf "%v %v" .status.exitCode .status.reason`)
}

func (c container) state(t testing.TB) string {
	t.Helper()
	return c.inspect(t, "inspect", c.id, ".status.state")
}

// exec runs a script as a kubelet runs an exec probe.
func (c container) exec(t testing.TB, script string) string {
	t.Helper()
	return c.Must(t, "crictl", "exec", "--sync", c.id, "sh", "-ec", script)
}

// output returns what the container has printed on stdout or stderr, from its log.
func (c container) output(t testing.TB, stream string) string {
	t.Helper()
	var lines []string
	for line := range strings.Lines(fixture.ReadFile(t, c.log)) {
		if _, text, ok := strings.Cut(line, " "+stream+" F "); ok {
			lines = append(lines, text)
		}
	}
	return strings.TrimSpace(strings.Join(lines, ""))
}

func (c container) awaitOutput(t testing.TB, text string) {
	t.Helper()
	daemon.Eventually(t, "the container to print "+text, func() bool {
		ended := c.state(t) == "CONTAINER_EXITED"
		printed := strings.Contains(c.output(t, "stdout"), text)
		if ended && !printed {
			t.Fatalf("the container ended without printing %q:\n%s", text, fixture.ReadFile(t, c.log))
		}
		return printed
	})
}

// volume makes a folder that any user may write to, as a kubelet makes an emptyDir.
func (n node) volume(t testing.TB, name string) string {
	t.Helper()
	dir := filepath.Join(n.Dir, name)
	fixture.Check(t, os.Mkdir(dir, 0o777))
	fixture.Check(t, os.Chmod(dir, 0o777))
	return dir
}

func mount(source, destination string, readOnly bool) object {
	return object{"host_path": source, "container_path": destination, "readonly": readOnly}
}
