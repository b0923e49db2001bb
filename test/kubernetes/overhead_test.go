package kubernetes

import (
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/test/internal/fixture"
)

// TestOverhead measures a pod on the host, and holds it to deploy/runtimeclasses.yaml.
func TestOverhead(t *testing.T) {
	longForm(t)
	const limitMiB = 256
	class := regexp.MustCompile(`memory: (\d+)Mi`).FindStringSubmatch(fixture.ReadFile(t, "../../deploy/runtimeclasses.yaml"))
	overheadMiB, err := strconv.Atoi(class[1])
	fixture.Check(t, err)
	n := newNode(t, containerd2, "csbx")
	n.Must(t, "crictl", "pull", probeImage)
	// The first pod of a size makes the snapshot.
	spec := podSpec{handler: "csbx", memoryMiB: limitMiB}
	n.Must(t, "crictl", "rmp", "--force", n.runPod(t, spec).id)
	p := n.runPod(t, spec)
	defer n.Must(t, "crictl", "rmp", "--force", p.id)

	p.hostMemory(t, "idle")

	eater := p.start(t, containerSpec{name: "eater", memoryMiB: limitMiB, script: "exec probe eat"})
	fixture.Expect(t, "the end of a container that takes the whole limit", eater.wait(t), "137 OOMKilled")
	if p.hostMemory(t, "after its limit was reached") > limitMiB+overheadMiB {
		t.Errorf("the peak is more than the limit and the overhead of %d MiB, so a kubelet's cgroup would end the pod", overheadMiB)
	}
}

// hostMemory logs what the pod's sandbox takes of the node, and returns its peak in MiB.
func (p pod) hostMemory(t testing.TB, when string) int {
	t.Helper()
	dir, current, peak := "/sys/fs/cgroup/memory", "memory.usage_in_bytes", "memory.max_usage_in_bytes"
	if cgroups.IsCgroup2UnifiedMode() {
		dir, current, peak = "/sys/fs/cgroup", "memory.current", "memory.peak"
	}
	dir = filepath.Join(dir, podsCgroup, p.id)
	readMiB := func(file string) int {
		bytes, err := strconv.Atoi(strings.TrimSpace(fixture.ReadFile(t, p.Path(filepath.Join(dir, file)))))
		fixture.Check(t, err)
		return bytes >> 20
	}
	kinds := p.Must(t, "awk", `$1 ~ /^(anon|file|rss|cache)$/ { printf "%s %d ", $1, $2 / 1048576 }`, dir+"/memory.stat")
	t.Logf("host memory %s: %d MiB (%s), peak %d MiB; the shim has %s KiB resident",
		when, readMiB(current), kinds, readMiB(peak), p.Must(t, "sh", "-c", "ps -o rss= -p $(pgrep -n containerd-shim)"))
	return readMiB(peak)
}
