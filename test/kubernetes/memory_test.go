package kubernetes

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestAPodsContainerWithNoLimitGetsTheHostsMemory(t *testing.T) {
	fixture.Long(t)
	fixture.NeedMemory(t, 7<<10)
	n := newNode(t, containerd2, "csbx")
	n.WriteFile(t, "/etc/csbx/config.toml", "max_cpus = 1\nmax_memory = \"7GiB\"\n")
	n.Must(t, "crictl", "pull", probeImage)
	// A kubelet gives the sum of the limits that there are.
	p := n.runPod(t, podSpec{handler: "csbx", memoryMiB: 64})
	defer n.Must(t, "crictl", "rmp", "--force", p.id)
	p.start(t, containerSpec{name: "limited", memoryMiB: 64, script: "exec sleep 86400"})
	// One read takes at most 2 GiB, and each dd keeps its buffer while it writes to the pipe.
	job := p.start(t, containerSpec{name: "job", script: `for n in 1 2 3 4; do
		dd if=/dev/zero bs=1536M count=1 | { head -c 1 >/tmp/$n; sleep 86400; } &
		until [ -s /tmp/$n ]; do sleep 1; done; done
		[ $(cat /sys/fs/cgroup/memory.current) -gt $((6 << 30)) ]`})
	fixture.Expect(t, "the end of a job that takes 6 GiB", job.wait(t), "0 Completed")
}
