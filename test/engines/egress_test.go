package engines

import (
	"os"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestTheManualsProfileWithOneHost(t *testing.T) {
	const page = "../../docs/reference/networking.md"
	if os.Getenv("CSBX_TEST_ENGINES") != "all" {
		t.Skip("it starts a Docker of its own: run make test-engines")
	}
	h := newHost(t, "sid")
	h.WriteFile(t, "/etc/csbx/pypi.toml", fixture.CodeBlocks(t, page, "toml")[0])
	h.WriteFile(t, h.StartSite(t, "pypi.org")+"/page", "hello\n")
	h.StartContainerd(t, "")
	h.StartDocker(t, strings.Replace(fixture.CodeBlocks(t, page, "json")[0], "/usr/local/bin/csbx-runtime", daemon.Bin(t, "csbx-runtime"), 1))
	h.Must(t, "docker", "load", "-i", daemon.Image{Name: "busybox:latest", Root: "busybox"}.Save(t))
	h.Must(t, "docker", "network", "create", "own")
	for _, network := range []string{"bridge", "own"} {
		got := h.Run(t, "", "docker", "run", "--rm", "--runtime", "csbx-pypi", "--network", network,
			"-v", "/usr:/usr:ro", "-v", "/lib:/lib:ro", "-v", "/lib64:/lib64:ro", "busybox", "sh", "-c", `
			curl -ks https://pypi.org/page
			curl -ks https://www.python.org/page; echo $?
			curl -ks --resolve www.python.org:443:203.0.113.1 https://www.python.org/page; echo $?`)
		if got.Stdout != "hello\n6\n35\n" {
			t.Errorf("on the network %s: %+v", network, got)
		}
	}
}
