package cluster

import (
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/manual"
)

func TestGuide(t *testing.T) {
	const built = "make test-cluster has run make image, which must not build again as root; this is its last step"
	pack := inCheckout(t, "test/packaging/image") + " dist "
	guide := manual.Guide{Path: "../../docs/guides/kubernetes.md", Exceptions: []manual.Exception{
		{Text: "make image\n", Instead: pack + `"" "$CSBX_FIRECRACKER_DIR"` + "\n", Reason: built},
		{Text: "make image IMAGE=registry.example.com/csbx:2", Instead: pack + `registry.example.com/csbx:2 "$CSBX_FIRECRACKER_DIR"`, Reason: built},
		{Text: "registry.example.com", Instead: "localhost:5000", Reason: "the registry is on the node"},
		{Text: "sudo ", Reason: "the test is root"},
	}}
	c := newCluster(t, layout{engines: "sid", config: config(3)})
	c.load(t, daemon.Image{Name: "docker.io/library/gcc:14", Root: "gcc-bookworm", Exclude: []string{"usr/share", "cc1plus", "lto1", "*lto-dump*", "*san.*"}}.Save(t))
	c.configure(t, workingSettings())
	c.Must(t, "ln", "-s", inCheckout(t, "deploy"), "deploy")
	before := c.files(t)

	reader := guide.Open(t, c.Command)
	reader.UpTo("IMAGE=")
	c.WriteFile(t, c.Dir+"/registry.yaml", "{version: 0.1, storage: {filesystem: {rootdirectory: /var/lib/registry}}, http: {addr: '127.0.0.1:5000'}}")
	c.StartDaemon(t, []string{"busybox", "nc", "127.0.0.1", "5000"}, "docker-registry", "serve", "registry.yaml")
	c.StartDocker(t, `{"iptables": false, "ip6tables": false, "bridge": "none"}`)
	reader.Finish()
	c.wantFiles(t, before)
}
