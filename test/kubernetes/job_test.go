package kubernetes

import (
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// TestJob runs what a kubelet makes of the Job in docs/kubernetes.md.
func TestJob(t *testing.T) {
	longForm(t)
	const gcc = "images.test/gcc:1"
	n := newNode(t, containerd2, "runc")
	n.Must(t, "ctr", "--namespace", "k8s.io", "images", "import", daemon.Image{Name: gcc, Root: "gcc-bookworm"}.Save(t))
	daemon.Eventually(t, "CRI to see the image", func() bool { return n.Run(t, "", "crictl", "inspecti", gcc).Code == 0 })
	source := n.volume(t, "source")
	fixture.WriteFile(t, filepath.Join(source, "hello.c"), "#include <stdio.h>\nint main(void) { puts(\"hello from a microVM\"); }\n", 0o644)

	p := n.runPod(t, podSpec{handler: "csbx-c-build", memoryMiB: 512})
	defer n.Must(t, "crictl", "rmp", "--force", p.id)
	job := p.start(t, containerSpec{
		name: "build", image: gcc, memoryMiB: 512, mounts: []object{mount(source, "/src", true)},
		script: "gcc -O2 -o /tmp/hello /src/hello.c && /.csbx/run /tmp/hello",
	})
	expect(t, "the job's end", job.wait(t), "0 Completed")
	expect(t, "its log", job.output(t, "stdout")+job.output(t, "stderr"), "hello from a microVM")
}
